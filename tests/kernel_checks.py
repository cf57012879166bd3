"""The Triton kernels against float64 references, and their compilation without a GPU.

Triton reads TRITON_INTERPRET when it is imported, so `test_kernels.py` runs this file in a new process.
"""

import re
import subprocess
import sys
import tempfile

import torch
import torch.nn.functional as F
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver, jit

from nnunet_ext.kernels.cuda import instance_norm, narrow_conv, window_attention
from nnunet_ext.networks.hybrid_swin import attention_torch
from nnunet_ext.networks.hybrid_swin.windows import Windows, table_rows


class Checker:
    def __init__(self, device, dtype, tolerance):
        self.device, self.dtype, self.tolerance = torch.device(device), dtype, tolerance
        torch.manual_seed(0)

    def draw(self, *shape, dtype=None):
        return torch.randn(*shape).to(self.device, dtype or self.dtype)

    def assert_close(self, actual, expected):
        errors = [float((a - e).norm() / e.norm()) for a, e in zip(actual, expected, strict=True)]
        assert all(error < self.tolerance for error in errors), errors

    def check_attention(self, shape, shift, head_size):
        """The reference is autograd through the float64 operators, which equal masked attention."""
        windows = Windows(shape, 7, shift, self.device)
        qkv = self.draw(torch.Size(shape).numel(), 3, 2, head_size)
        table = self.draw(table_rows(7, len(shape) - 1), 2, dtype=torch.float32)
        grad = self.draw(*qkv[:, 0].shape)
        leaves = [x.double().requires_grad_() for x in (qkv, table)]
        expected = attention_torch.compute_forward(*leaves, windows)
        expected += torch.autograd.grad(expected[0], leaves, grad.double())
        output, log_sums = window_attention.compute_forward(qkv, table, windows)
        deltas = (output.float() * grad).sum(-1)
        for module in (window_attention, attention_torch):
            gradients = module.compute_backward(qkv, table, windows, grad, log_sums, deltas)
            self.assert_close((output, log_sums, *gradients), [x.detach() for x in expected])

    def check_convolution(self, size, channels, outputs, dilation):
        x, weight = self.draw(*size, channels), self.draw(outputs, channels, 3, 3, 3)
        addend, grad = self.draw(*size, outputs), self.draw(*size, outputs)
        leaf = weight.double().requires_grad_()
        output = (
            F.conv3d(x.double().movedim(-1, 1), leaf, None, 1, dilation, dilation).movedim(1, -1) + addend
        )
        expected = output.detach(), torch.autograd.grad(output, leaf, grad.double())[0].movedim(1, -1)
        for forward, backward in (
            (narrow_conv.compute_forward, narrow_conv.compute_weight_gradient),
            (narrow_conv.compute_forward_in_torch, narrow_conv.compute_weight_gradient_in_torch),
        ):
            self.assert_close(forward(x, weight, addend, dilation) + backward(x, grad, dilation), expected)

    def check_norm(self, size, channels, slope):
        x, grad = self.draw(*size, channels) + 3, self.draw(*size, channels)
        weight, bias = self.draw(2, channels, dtype=torch.float32)
        leaves = [tensor.double().requires_grad_() for tensor in (x, bias, weight)]
        output = F.instance_norm(leaves[0].movedim(-1, 1), weight=leaves[2], bias=leaves[1]).movedim(1, -1)
        output = F.leaky_relu(output, slope)
        expected = output.detach(), *torch.autograd.grad(output, leaves, grad.double())
        for forward, backward in (
            (instance_norm.compute_forward, instance_norm.compute_backward),
            (instance_norm.compute_forward_in_torch, instance_norm.compute_backward_in_torch),
        ):
            actual, moments = forward(x, weight, bias, slope)
            grad_x, sums = backward(x, weight, bias, slope, moments, grad)
            self.assert_close((actual, grad_x, *sums.sum(0)), expected)


def run_interpreted():
    checker = Checker("cpu", torch.float32, 1e-5)
    checker.check_attention((1, 5, 4, 4), 0, 16)
    checker.check_attention((2, 9, 8), 3, 4)
    checker.check_convolution((1, 2, 3, 5), 8, 24, 1)
    checker.check_convolution((1, 3, 4, 5), 24, 32, 2)
    for channels, slope in ((24, 0.0), (320, 0.01), (48, 1.0)):
        checker.check_norm((2, 3, 4, 5), channels, slope)
    Checker("cpu", torch.float16, 5e-3).check_attention((1, 5, 4, 4), 0, 16)  # adds the bias by a product


class OfflineDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # the key of Triton's in-memory cache

    def get_current_stream(self, device=None):
        return 0


def compile_and_report(function, *arguments, grid, warmup, run=jit.JITFunction.run, **options):
    kernel = run(function, *arguments, grid=grid, warmup=True, **options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    print(function.fn.__name__, *re.findall(r"REG:\d+|STACK:\d+", usage), f"SHARED:{kernel.metadata.shared}")


def run_compiler(capability):
    """Prints the resources of each kernel, at the paper-sized network's first level."""
    driver.set_active(OfflineDriver(capability))
    jit.JITFunction.run = compile_and_report
    x, gain = torch.empty(1, 16, 128, 128, 24, dtype=torch.bfloat16), torch.empty(24)
    qkv, table = torch.empty(16**3, 3, 3, 16, dtype=torch.bfloat16), torch.empty(13**3, 3)
    windows = Windows((1, 16, 16, 16), 7, 3, qkv.device)
    output, log_sums = window_attention.compute_forward(qkv, table, windows)
    window_attention.compute_backward(qkv, table, windows, output, log_sums, log_sums)
    narrow_conv.compute_forward(x, x.new_empty(24, 24, 3, 3, 3), None, 2)
    narrow_conv.compute_weight_gradient(x, x, 2)
    instance_norm.compute_backward(
        x, gain, gain, 0.0, instance_norm.compute_forward(x, gain, gain, 0.0)[1], x
    )


if __name__ == "__main__":
    run_compiler(int(sys.argv[1])) if sys.argv[1:] else run_interpreted()
