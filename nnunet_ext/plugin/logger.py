"""Defers Weights & Biases until the trainer owns its fold. Starting it deletes the fold's `wandb/`."""

import os
from contextlib import AbstractContextManager
from unittest import mock

from nnunetv2.training.logging.nnunet_logger import MetaLogger
from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as stock

from nnunet_ext.files import Json


class DeferredLogger(MetaLogger):
    loggers: list

    def __init__(self, output_folder: str, resume: bool, **_: object) -> None:
        with mock.patch.dict(os.environ, nnUNet_wandb_enabled="0"):
            super().__init__(output_folder, resume)
        self._config: Json = {}
        self._is_started = False

    def update_config(self, config: Json) -> None:
        self._config |= config
        super().update_config(config)

    def start_external_loggers(self, *, resume: bool) -> None:
        if not self._is_started:
            self._is_started = True
            self.loggers += MetaLogger(self.output_folder, resume).loggers
            super().update_config(self._config)


def defer_external_loggers() -> AbstractContextManager:
    return mock.patch.object(stock, "MetaLogger", DeferredLogger)
