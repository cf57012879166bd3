"""Swaps parts of nnU-Net's training for our trainers, and only for them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, wraps
from pathlib import Path
from typing import Any
from unittest import mock
from weakref import WeakSet

from nnunetv2.experiment_planning.experiment_planners import default_experiment_planner
from nnunetv2.run import run_training
from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as stock
from nnunetv2.utilities.dataset_name_id_conversion import maybe_convert_to_dataset_name

from nnunet_ext.files import write_json
from nnunet_ext.plugin import discovery
from nnunet_ext.plugin.workers import Workers

_trainers: WeakSet = WeakSet()


def divert_pretrained_weights(trainer: Any) -> None:
    """nnU-Net hands its loader the network alone, and the trainer is who knows the channels and labels."""
    _trainers.add(trainer)
    _install()


@cache
def _install() -> None:
    stock_loader = run_training.load_pretrained_weights

    @wraps(stock_loader)
    def load(network: Any, fname: str, *args: Any, **kwargs: Any) -> None:
        if owner := next((trainer for trainer in _trainers if trainer.network is network), None):
            owner.load_pretrained(Path(fname))
            owner.check_pretrained_cases(Path(fname))
        else:
            stock_loader(network, fname, *args, **kwargs)

    run_training.load_pretrained_weights = load


def atomic_json() -> AbstractContextManager:
    """nnU-Net writes the plans and the split in place, where a kill or another fold would find half."""
    return mock.patch.object(stock, "save_json", lambda content, file, **_: write_json(Path(file), content))


def skip_writes() -> AbstractContextManager:
    """In nnU-Net's `on_train_start`, every rank writes the model's JSON files."""
    return mock.patch.multiple(stock, save_json=mock.DEFAULT, shutil=mock.DEFAULT)


def get_requested_dataset() -> str | None:
    """The name of the dataset that nnUNetv2_train was given, while it constructs its trainer."""
    name_or_id = discovery.requested_dataset
    return None if name_or_id is None else str(maybe_convert_to_dataset_name(name_or_id))  # not np.str_


def keeping_split() -> AbstractContextManager:
    """nnU-Net's planner fails on a split of the user's own, if the raw dataset has another."""
    copy = default_experiment_planner._maybe_copy_splits_file
    return mock.patch.object(
        default_experiment_planner,
        "_maybe_copy_splits_file",
        lambda source, target: Path(target).exists() or copy(source, target),
    )


@contextmanager
def our_workers() -> Iterator[None]:
    """If the second loader fails to start, this ends the first, which the trainer never gets to see."""
    with ExitStack() as started:

        def start(*args: Any, **kwargs: Any) -> Workers:
            workers = Workers(*args, **kwargs)
            started.callback(workers._finish)
            return workers

        with mock.patch.object(stock, "NonDetMultiThreadedAugmenter", start):
            yield
        started.pop_all()
