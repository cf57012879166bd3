"""What we rely on inside nnU-Net, so that a release which moves any of it is refused by name."""

import inspect
from functools import cache
from importlib import metadata
from pkgutil import resolve_name

from nnunet_ext.errors import refuse_if_any
from nnunet_ext.plugin import messages, versions

_TRAINING = "training.nnUNetTrainer.nnUNetTrainer:"
_TRAINER = _TRAINING + "nnUNetTrainer."
_PREDICTOR = "inference.predict_from_raw_data:nnUNetPredictor."
_HOOKS = """initialize configure_optimizers _build_loss _get_deep_supervision_scales get_dataloaders
    get_tr_and_val_datasets configure_rotation_dummyDA_mirroring_and_inital_patch_size
    set_deep_supervision_enabled run_training on_train_start on_train_end on_epoch_start on_epoch_end
    on_train_epoch_start on_train_epoch_end on_validation_epoch_start on_validation_epoch_end train_step
    validation_step save_checkpoint load_checkpoint _do_i_compile do_split"""

# Each thing that we patch, override or call, and the parameters that we need it to have.
SEAMS = {
    "utilities.find_class_by_name:recursive_find_python_class": "folder class_name",
    "run.run_training:run_training": "trainer_class_name num_gpus device",
    "run.run_training:get_trainer_from_args": "dataset_name_or_id continue_training",
    "run.run_training:recursive_find_trainer_class_by_name": "",
    "run.run_training:load_pretrained_weights": "network fname",
    "experiment_planning.experiment_planners.default_experiment_planner:_maybe_copy_splits_file": "",
    "training.logging.nnunet_logger:MetaLogger.get_checkpoint": "",
    _TRAINING + "save_json": "",
    _TRAINING + "DDP": "device_ids",
    _TRAINING + "MetaLogger": "output_folder resume",
    _TRAINING + "NonDetMultiThreadedAugmenter": "data_loader transform",
    _TRAINING + "NonDetMultiThreadedAugmenter._start": "",
    _TRAINING + "NonDetMultiThreadedAugmenter._finish": "",
    _TRAINER + "__init__": "plans configuration fold dataset_json device",
    _TRAINER + "build_network_architecture": "plans_manager configuration_manager enable_deep_supervision",
    _TRAINER + "get_training_transforms": "use_mask_for_norm",
    _TRAINER + "perform_actual_validation": "save_probabilities",
    **{_TRAINER + hook: "" for hook in _HOOKS.split()},
    _PREDICTOR + "predict_logits_from_preprocessed_data": "",
    _PREDICTOR + "predict_sliding_window_return_logits": "",
    **versions.VERSION_SEAMS,
}


def moved() -> list[str]:
    problems = []
    for seam, needed in SEAMS.items():
        try:
            parameters = inspect.signature(resolve_name(f"nnunetv2.{seam}")).parameters
        except (ImportError, AttributeError, OSError) as error:
            problems.append(str(error))
        else:
            problems += [f"{seam} takes no {name}" for name in needed.split() if name not in parameters]
    return list(dict.fromkeys(problems))


def fix() -> str:
    wanted = next(each for each in metadata.requires("nnunet-ext") or () if each.startswith("nnunetv2"))
    return f'pip install "{wanted}"'


@cache
def require() -> None:
    messages.install()
    version = versions.NNUNET_VERSION
    refuse_if_any(moved(), f"nnunetv2 {version} has moved what nnunet-ext relies on. Run: {fix()}")
