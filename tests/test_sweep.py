"""The sliding window when the device runs out of memory, and the flags that it leaves alone."""

from functools import partial

import pytest
import torch

from nnunet_ext.errors import UserError
from nnunet_ext.inference.tiles import Tiling
from nnunet_ext.inference.volume import predict_volume

TILING = Tiling((4, 4, 4), 0.5, (0, 2))


class LimitedNetwork(torch.nn.Conv3d):
    def __init__(self, max_batch_size):
        torch.manual_seed(0)
        super().__init__(2, 3, 3, padding=1)
        self.max_batch_size, self.failure_count = max_batch_size, 0

    def forward(self, images):
        if len(images) > self.max_batch_size:
            self.failure_count += 1
            raise torch.OutOfMemoryError
        return super().forward(images)


def test_batch_shrinks_when_memory_runs_out():
    volume, limited = torch.randn(2, 9, 8, 7), LimitedNetwork(3)
    expected = predict_volume(LimitedNetwork(999), volume, TILING, 3, precision="fp32")
    torch.testing.assert_close(predict_volume(limited, volume, TILING, 3, precision="fp32"), expected)
    assert 0 < limited.failure_count < 8
    with pytest.raises(UserError, match="does not fit the free memory"):
        predict_volume(LimitedNetwork(0), volume, TILING, 3)


@pytest.mark.parametrize("caller_precision", ["ieee", "tf32"])
def test_fp32_prediction_avoids_tf32_and_restores_flag(request, caller_precision):
    flags, network, seen = torch.backends.cudnn.conv, LimitedNetwork(999), set()
    request.addfinalizer(partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    flags.fp32_precision = caller_precision
    network.register_forward_pre_hook(lambda *_: seen.add(flags.fp32_precision))
    predict_volume(network, torch.randn(2, 4, 4, 4), TILING, 3, precision="fp32")
    assert (seen, flags.fp32_precision) == ({"ieee"}, caller_precision)
