"""Decides at first use, on the real arguments, whether a Triton kernel or torch's operators serve."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache

import torch
from torch import Tensor

type Outputs = tuple[Tensor, ...]
type Implementation = Callable[..., Outputs]

_RELATIVE_TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 1e-2, torch.float32: 1e-3}
_TIMED_CALL_COUNT = 3
# The kernel serves unless it is slower by this factor, so that timing noise does not decide a tie.
_SLOWDOWN_LIMIT = 1.1

_uses_kernel: dict[tuple[str, Hashable], bool] = {}


@cache
def can_launch_triton() -> bool:
    """False if Triton is missing or cannot build its launcher, which needs a C compiler."""
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception as error:  # Triton has no common error class
        warnings.warn(f"Triton is unusable, so torch's slower operators serve: {error}", stacklevel=1)
        return False
    return True


def run_selected(name: str, kernel: Implementation, fallback: Implementation, *arguments: object) -> Outputs:
    """Calls `kernel` or `fallback`, which compute the same. The first argument is a tensor."""
    first = arguments[0]
    assert isinstance(first, Tensor)
    signature = tuple((a.shape, a.dtype) if isinstance(a, Tensor) else a for a in arguments)
    key = name, (first.device, signature)
    with torch.cuda.device_of(first), torch.autocast(first.device.type, enabled=False):
        if key not in _uses_kernel:
            decision = _prefer_kernel(name, lambda: kernel(*arguments), lambda: fallback(*arguments), first)
            if decision is not None:
                _uses_kernel[key] = decision
        outputs = (kernel if _uses_kernel.get(key) else fallback)(*arguments)
    return tuple(map(Tensor.detach, outputs))  # autograd forbids in-place changes to an operator's views


def forget_selections() -> None:
    _uses_kernel.clear()


def describe_selections() -> list[str]:
    """For each kernel that was called so far, the number of input shapes on which it serves."""
    totals = Counter(name for name, _ in _uses_kernel)
    served = Counter(name for (name, _), uses_kernel in _uses_kernel.items() if uses_kernel)
    return [f"{name}: Triton on {served[name]} of {total} shapes" for name, total in sorted(totals.items())]


def _prefer_kernel(
    name: str, kernel: Callable[[], Outputs], fallback: Callable[[], Outputs], first: Tensor
) -> bool | None:
    """None if these arguments cannot tell, as when an fp16 gradient has overflowed."""
    try:
        actual = kernel()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # such as too little shared memory on this card
        warnings.warn(f"Kernel {name} failed, so torch's operators serve: {error}", stacklevel=1)
        return False
    expected = fallback()
    if not all(tensor.isfinite().all() for tensor in expected):
        return None
    if not all(_is_close(*pair, first.dtype) for pair in zip(actual, expected, strict=True)):
        warnings.warn(f"Kernel {name} differs from torch's operators, so those serve.", stacklevel=1)
        return False
    del actual, expected
    return _measure_milliseconds(kernel) <= _SLOWDOWN_LIMIT * _measure_milliseconds(fallback)


def _is_close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    error, size = (torch.linalg.vector_norm(x, dtype=torch.float32) for x in (actual - expected, expected))
    underflow = torch.finfo(dtype).smallest_normal * expected.numel() ** 0.5
    return bool(error <= _RELATIVE_TOLERANCE[dtype] * size + underflow)


def _measure_milliseconds(function: Callable[[], Outputs]) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    function()
    start.record()
    for _ in range(_TIMED_CALL_COUNT):
        function()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop)
