"""Keeps nnU-Net's validation step in the trainer's precision."""

from contextlib import AbstractContextManager, nullcontext
from unittest import mock

from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as stock


def disable_stock_autocast() -> AbstractContextManager:
    """On CUDA nnU-Net enters autocast itself, which would turn precision=fp32 into fp16."""
    return mock.patch.object(stock, "autocast", lambda *_, **__: nullcontext())
