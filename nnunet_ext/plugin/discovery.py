"""Lets `-tr` and `-pl` find our classes. The start-up hook calls `install` at every Python start.

nnU-Net has no entry points, so we wait for its class finder to be imported and wrap that. To cost other
programs nothing, this module imports only `sys` until then.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

FINDER_MODULE = "nnunetv2.utilities.find_class_by_name"
COMMAND_MODULE = "nnunetv2.run.run_training"
CLASSES = {
    "HybridSwinTrainer": "nnunet_ext.trainers",
    "DiffusionTrainer": "nnunet_ext.trainers",
    "StockBudgetTrainer": "nnunet_ext.trainers",
    "UNetRecipeTrainer": "nnunet_ext.trainers",
    "SwinUNETRTrainer": "nnunet_ext.trainers",
    "PlainDenoiserTrainer": "nnunet_ext.trainers",
    "HybridSwinPlanner": "nnunet_ext.planners",
    "DiffusionPlanner": "nnunet_ext.planners",
}
requested_dataset: "str | None" = None  # the name or ID, while `get_trainer_from_args` runs


def install() -> None:
    if not any(isinstance(finder, _Watcher) for finder in sys.meta_path):  # a venv reads its .pth files twice
        sys.meta_path.insert(0, _Watcher())


class _Watcher:
    """An import finder that finds nothing itself, and patches two modules once they have run."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in _PATCHES:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: "ModuleType") -> None:
                execute(module)
                for function, wrap in _PATCHES[name].items():
                    # Some loaders serve several modules. A missing function is for `doctor` to report.
                    if module.__name__ == name and hasattr(module, function):
                        setattr(module, function, wrap(getattr(module, function)))

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _answering_our_names_first(search: "Any") -> "Any":
    from functools import wraps
    from importlib import import_module

    @wraps(search)
    def find(*args: "Any", **kwargs: "Any") -> "Any":
        name = _our_name(args, kwargs)
        if name is None:
            return search(*args, **kwargs)
        import_module("nnunet_ext.plugin.seams").require()
        return getattr(import_module(CLASSES[name]), name)

    return find


def _supervising_our_ranks(train: "Any") -> "Any":
    """nnU-Net starts or joins the ranks before it looks the trainer up, so nothing of ours would run yet."""
    import os
    from functools import wraps
    from importlib import import_module
    from inspect import signature

    @wraps(train)
    def run_training(*args: "Any", **kwargs: "Any") -> "Any":
        is_torchrun = all(variable in os.environ for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
        if is_torchrun or _our_name(args, kwargs) or "nnUNet_extTrainer" in os.environ:
            bound = signature(train).bind(*args, **kwargs)
            bound.apply_defaults()
            given = bound.arguments
            is_spawning = given.get("num_gpus", 1) > 1
            if (is_spawning or is_torchrun) and (name := given.get("trainer_class_name")):
                trainer = sys.modules[COMMAND_MODULE].recursive_find_trainer_class_by_name(name)
                if hasattr(trainer, "supervising_ranks"):
                    join = import_module("nnunet_ext.plugin.ddp").join_torchrun
                    with trainer.supervising_ranks() if is_spawning else join(given["device"]):
                        return train(*args, **kwargs)
        return train(*args, **kwargs)

    return run_training


def _record_requested_dataset(get_trainer: "Any") -> "Any":
    """nnU-Net passes the trainer only the plans, and not the dataset whose directory holds them."""
    from functools import wraps

    @wraps(get_trainer)
    def get_trainer_from_args(*args: "Any", **kwargs: "Any") -> "Any":
        global requested_dataset
        requested_dataset = args[0] if args else kwargs.get("dataset_name_or_id")
        try:
            return get_trainer(*args, **kwargs)
        finally:
            requested_dataset = None

    return get_trainer_from_args


def _our_name(args: "Any", kwargs: "Any") -> "str | None":
    """By value and not by position, so that a changed signature breaks no stock class."""
    return next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, str) and arg in CLASSES), None)


_PATCHES: "dict[str, dict[str, Any]]" = {
    FINDER_MODULE: {"recursive_find_python_class": _answering_our_names_first},
    COMMAND_MODULE: {
        "run_training": _supervising_our_ranks,
        "get_trainer_from_args": _record_requested_dataset,
    },
}
