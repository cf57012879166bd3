"""Hands whole volumes of our trainers' models, and only those, from nnU-Net's predictors to ours.

Importing our trainers installs this, so a process that uses none of them never sees it.
"""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import numpy as np
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from torch import Tensor

from nnunet_ext.inference.tiles import Tiling
from nnunet_ext.inference.volume import predict_volume
from nnunet_ext.networks.base import unwrap
from nnunet_ext.networks.stock import accelerate
from nnunet_ext.plugin import versions
from nnunet_ext.settings.common import Prediction
from nnunet_ext.settings.plans import SECTION

STOCK_TILE_STEP = 0.5  # nnU-Net always passes a step, so this one is taken as "not chosen"


@cache
def install() -> None:
    _divert(nnUNetPredictor, "predict_logits_from_preprocessed_data", _predict_logits)
    _divert(nnUNetPredictor, "predict_sliding_window_return_logits", partial(_predict_logits, folds=()))
    if versions.IS_2_9:
        from nnunetv2.inference.predict_streaming import nnUNetPredictorStreaming as Streaming

        _divert(Streaming, "_predict_and_export_streaming", _predict_segmentation)
        # These two would detach the output layer, compile the network and run it in fp16.
        _divert(Streaming, "_prepare_standalone_inference", lambda self, *_, **__: self._ensure_weights())
        _divert(Streaming, "warm_up", lambda *_, **__: None)


def _divert(predictor_class: type, method_name: str, replacement: Callable[..., Any]) -> None:
    stock = getattr(predictor_class, method_name)

    @wraps(stock)
    def dispatch(predictor: nnUNetPredictor, *args: Any, **kwargs: Any) -> Any:
        # Only our trainers write this top-level section, into the plans of their results.
        is_ours = SECTION in predictor.plans_manager.plans
        return (replacement if is_ours else stock)(predictor, *args, **kwargs)

    setattr(predictor_class, method_name, dispatch)


def _predict_logits(predictor: nnUNetPredictor, *args: Tensor, folds: Any = None, **kwargs: Tensor) -> Tensor:
    """`folds` are state dicts. None means all of the predictor's, and () the network's current weights."""
    (volume,) = (*args, *kwargs.values())
    configuration = predictor.configuration_manager
    section = configuration.configuration[SECTION]
    settings = Prediction.model_validate({key: section[key] for key in Prediction.model_fields})
    tiling = Tiling(
        tuple(configuration.patch_size),
        settings.tile_step if predictor.tile_step_size == STOCK_TILE_STEP else predictor.tile_step_size,
        tuple(settings.mirror_axes or ()) if predictor.use_mirroring else (),
        predictor.use_gaussian,
    )
    return predict_volume(
        accelerate(unwrap(predictor.network).to(predictor.device)),
        volume,
        tiling,
        predictor.label_manager.num_segmentation_heads,
        precision=settings.precision,
        folds=list(filter(None, predictor.list_of_parameters or ())) if folds is None else folds,
        show_progress=predictor.allow_tqdm,
    )


def _predict_segmentation(
    predictor: Any, data: Tensor, properties: dict, *_: object, probability_writer: Any = None, **__: object
) -> np.ndarray:
    """Resamples as `nnUNetv2_predict` does, so that both commands give one mask."""
    configuration = predictor.configuration_manager
    spacing = [properties["spacing"][axis] for axis in predictor.plans_manager.transpose_forward]
    logits = configuration.resampling_fn_probabilities(
        _predict_logits(predictor, data),
        properties["shape_after_cropping_and_before_resampling"],
        [spacing[0], *configuration.spacing][-3:],
        spacing,
    )
    logits = torch.as_tensor(logits)
    segmentation = np.asarray(predictor.label_manager.convert_logits_to_segmentation(logits))
    if probability_writer is not None:
        probability_writer.begin(0)
        for index, plane in enumerate(logits.unbind(1)):
            probability_writer.put(index, plane.to(predictor.device))
    return predictor._revert_geometry(segmentation, properties)
