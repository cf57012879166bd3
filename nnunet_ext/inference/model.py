"""Any trained nnU-Net v2 model, loaded and ready to predict."""

import copy
import inspect
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch import Tensor, nn

from nnunet_ext.checkpoint_files import read_checkpoint, resolve_mirror_axes
from nnunet_ext.checkpoint_paths import list_checkpoints, resolve_checkpoint
from nnunet_ext.errors import UserError
from nnunet_ext.files import Json, digest_of, read_json
from nnunet_ext.inference.diffusion import DiffusionPredictor
from nnunet_ext.inference.frame import READERS, Frame
from nnunet_ext.inference.labels import Labels
from nnunet_ext.inference.sweep import sweeping
from nnunet_ext.inference.tiles import Tiling
from nnunet_ext.inference.two_looks import TwoLooks
from nnunet_ext.inference.volume import predict_volume
from nnunet_ext.networks.base import Segmenter, Size
from nnunet_ext.networks.diffusion import DiffusionSegmenter
from nnunet_ext.networks.hybrid_swin import HybridSwin
from nnunet_ext.networks.stock import accelerate
from nnunet_ext.plugin.versions import locate_layer_class
from nnunet_ext.settings.common import Settings, channels_in_order
from nnunet_ext.settings.plans import SECTION, settings_of

_STOCK_TRAINER = "nnUNetTrainer"
_MIN_COMPILED_VOXELS = 6000 * 128**3  # an estimate: 90 s of compiling against 15 ms saved on each such tile


class _StockSettings(Settings):
    """Of a trainer that is not ours. Only the prediction settings apply."""

    method: str = "stock"


class Model:
    """`changes` override those of its prediction settings that this model has."""

    def __init__(
        self,
        folder: Path,
        folds: Sequence[int | str] | None,
        checkpoint: str,
        changes: Json,
        device: torch.device,
    ) -> None:
        self.folder, self.files = folder, _checkpoint_files(folder, folds, checkpoint)
        checkpoints = [read_checkpoint(path, "Leave this fold out with -f.") for path in self.files.values()]
        if not {"init_args", "trainer_name"} <= set(checkpoints[0]):
            raise UserError(f"the checkpoints in {folder} hold only weights, and do not name their trainer.")
        self.dataset, self.plans = (
            read_json(folder / "dataset.json"),
            PlansManager(read_json(folder / "plans.json")),
        )
        self.configuration = self.plans.get_configuration(checkpoints[0]["init_args"]["configuration"])
        self._refuse_unsupported()
        roles = channels_in_order(self.dataset)
        self.roles = [role if roles.count(role) == 1 else f"channel {i}" for i, role in enumerate(roles)]

        trainer = _trainer_class(checkpoints[0]["trainer_name"])
        self._check_layer_classes()  # after the trainer's imports, which count as trusted
        self.settings = self._settings(trainer, checkpoints[0], changes)
        self.labels = Labels.of_dataset(self.dataset, getattr(self.settings, "outputs", None))
        self.network = self._build(trainer).to(device).eval()
        self.tiling = Tiling(
            tuple(self.configuration.patch_size), self.settings.tile_step, self.settings.mirror_axes or ()
        )
        # nnU-Net's trainers use fp16 on CUDA, which is also finer than bf16.
        trained_in_fp16 = device.type == "cuda" and isinstance(self.settings, _StockSettings)
        self.precision = (
            "fp16" if trained_in_fp16 and self.settings.precision == "auto" else self.settings.precision
        )
        self.folds = [
            self._load(path, each) for path, each in zip(self.files.values(), checkpoints, strict=True)
        ]
        if len(self.folds) == 1:
            self.folds = []  # the network holds it

    def _refuse_unsupported(self) -> None:
        if self.configuration.previous_stage_name:
            raise UserError(f"{self.folder} is a cascade's second stage. Predict it with nnUNetv2_predict.")
        if (reader := self.plans.plans["image_reader_writer"]) not in READERS:
            raise UserError(
                f"{self.folder} reads its images with {reader}, which is no reader of NIfTI files."
            )

    def _check_layer_classes(self) -> None:
        """nnU-Net imports and calls whatever the plans name, and drops a layer that it cannot find."""
        planned = self.configuration
        values = [
            planned.network_arch_init_kwargs[key] for key in planned.network_arch_init_kwargs_req_import
        ]
        names = [name for value in values for name in (value if isinstance(value, list) else [value])]
        for name in filter(None, [planned.network_arch_class_name, *names]):
            try:
                if locate_layer_class(name) is None:
                    raise ValueError("No such class is installed.")
            except ValueError as error:
                raise UserError(
                    f"the plans of {self.folder} name {name}, which is no layer or network. {error}"
                ) from error

    def _settings(self, trainer: Any, checkpoint: Json, changes: Json) -> Settings:
        """Our trainers store theirs in the plans; nnU-Net's own store only the mirror axes."""
        entries, kind = self.configuration.configuration, getattr(trainer, "settings_class", _StockSettings)
        section = {} if kind is _StockSettings else entries[SECTION]
        entries[SECTION] = section | {
            "mirror_axes": resolve_mirror_axes(section.get("mirror_axes"), checkpoint)
        }
        entries[SECTION] |= {key: value for key, value in changes.items() if key in kind.PREDICTION_KEYS}
        return settings_of(entries, kind).with_mirror_axes(len(self.configuration.patch_size))

    def _build(self, trainer: Any) -> nn.Module:
        planned = self.configuration
        described = planned.network_arch_class_name, planned.network_arch_init_kwargs
        arguments: tuple = (*described, planned.network_arch_init_kwargs_req_import)
        channels = len(self.roles), len(self.labels.names)
        if trainer is None:
            return accelerate(
                get_network_from_plans(*arguments, *channels, allow_init=False, deep_supervision=False)
            )
        if "plans_manager" in inspect.signature(trainer.build_network_architecture).parameters:
            arguments = self.plans, planned
        return accelerate(
            trainer.build_network_architecture(*arguments, *channels, enable_deep_supervision=False)
        )

    def _load(self, path: Path, checkpoint: Json) -> Mapping[str, Tensor]:
        """Returns a copy, since a running job may replace the file."""
        try:
            self.network.load_state_dict(checkpoint.pop("network_weights"))
        except RuntimeError as error:
            raise UserError(f"the weights in {path} do not fit the plans.json of {self.folder}.") from error
        return copy.deepcopy(self.network.state_dict()) if len(self.files) > 1 else {}

    @property
    def samples(self) -> bool:
        return isinstance(self.network, DiffusionSegmenter)

    @property
    def diffusion(self) -> DiffusionSegmenter:
        assert isinstance(self.network, DiffusionSegmenter)
        return self.network

    def describe(self) -> Json:
        """All that decides this model's results, wherever its folder lies."""
        files = [*self.files.values(), self.folder / "plans.json", self.folder / "dataset.json"]
        return {
            "files": {path.relative_to(self.folder).as_posix(): digest_of(path) for path in files},
            "settings": self.settings.model_dump(mode="json", include=set(self.settings.PREDICTION_KEYS)),
        }

    def replicate(self, device: torch.device) -> "Model":
        """The same model with its weights on `device`."""
        replica = copy.copy(self)
        replica.network = copy.deepcopy(self.network).to(device)
        replica.folds = [{key: value.to(device) for key, value in fold.items()} for fold in self.folds]
        return replica

    def compile_if_worthwhile(self, case_count: int) -> None:
        """Only the Swin stems have many small operators left to fuse; our kernels cover the U-Nets."""
        is_allowed = os.environ.get("nnUNet_compile", "1").lower() in ("1", "t", "true")  # noqa: SIM112
        if not (is_allowed and isinstance(self.network, HybridSwin)):
            return
        size = np.maximum((1, *self.configuration.median_image_size_in_voxels)[-3:], self.tiling.extent)
        views = self.tiling.views(self.tiling.tiles(size.astype(int).tolist()))
        voxels = case_count * max(1, len(self.folds)) * len(views) * math.prod(self.tiling.patch)
        if voxels >= _MIN_COMPILED_VOXELS and next(self.network.parameters()).is_cuda:
            self.network.compile()

    def logits(self, frame: Frame, *, fast: bool, show_progress: bool) -> Tensor:
        return predict_volume(
            self.network,
            frame.volume,
            self.tiling,
            len(self.labels.names),
            fast=TwoLooks(self.labels.exclusive, self._divisor()) if fast else None,
            precision=self.precision,
            folds=self.folds,
            show_progress=show_progress,
        )

    def probabilities(self, frame: Frame, logits: Tensor) -> np.ndarray:
        """(K, X, Y, Z) on the scans' grid."""
        exclusive, logits = self.labels.exclusive, frame.resampled(logits)
        return frame.to_source(logits.softmax(0) if exclusive else logits.sigmoid(), first_outside=exclusive)

    def et_moments(
        self, frame: Frame, wanted: np.ndarray, min_samples: int, *, fast: bool, show_progress: bool
    ) -> np.ndarray:
        """The ET denoiser's mean and mean square (2, X, Y, Z), where `wanted` (X, Y, Z), and 0 elsewhere."""
        network = self.diffusion
        options: Json = {"precision": self.precision, "folds": self.folds, "show_progress": show_progress}
        with (
            network.taking(max(min_samples, network.design.et_samples)),
            sweeping(network, frame.volume, self.tiling, **options) as sweep,
        ):
            padded = self.tiling.pad(frame.from_source(wanted)[None])[0][0]
            moments = sweep.unpadded(DiffusionPredictor(network, sweep, fast=fast).et_moments(padded))
        return frame.to_source(frame.resampled(moments)) * wanted

    def _divisor(self) -> Size | None:
        if isinstance(self.network, Segmenter):
            return self.network.divisor
        if type(self.network) in (PlainConvUNet, ResidualEncoderUNet):
            return tuple(np.prod(self.configuration.pool_op_kernel_sizes, axis=0).tolist())
        return None


def _checkpoint_files(folder: Path, folds: Sequence[int | str] | None, name: str) -> dict[str, Path]:
    """By fold. Without `folds`: every numbered fold that has this checkpoint, or else fold `all`."""
    if not (folder / "plans.json").is_file():
        raise UserError(f"{folder} is no model: it must hold plans.json, dataset.json and fold_* folders.")
    candidates = {path: resolve_checkpoint(path / name) for path in sorted(folder.glob("fold_*"))}
    found = {fold.name.removeprefix("fold_"): path for fold, path in candidates.items() if path.is_file()}
    wanted = [str(fold) for fold in folds or [fold for fold in found if fold.isdigit()] or ["all"]]
    if missing := [fold for fold in wanted if fold not in found]:
        others = [str(path.relative_to(folder)) for fold in candidates for path in list_checkpoints(fold)]
        lacking = f"fold_{missing[0]}/{name}" if folds else name
        raise UserError(f"{folder} has no {lacking}. Its checkpoints are: {', '.join(others) or 'none'}.")
    return {fold: found[fold] for fold in sorted(wanted)}


def _trainer_class(name: str) -> Any:
    """None for nnU-Net's own, whose network the plans describe: importing it would take seconds."""
    if name == _STOCK_TRAINER:
        return None
    from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

    try:
        return recursive_find_trainer_class_by_name(name)
    except RuntimeError as error:
        raise UserError(
            f"the model's trainer {name} is not installed. Name its folder in nnUNet_extTrainer."
        ) from error
