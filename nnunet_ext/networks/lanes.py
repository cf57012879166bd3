"""Short vectors of fp32 for Numba, and a matrix product from them.

Numba vectorises only an innermost loop, so it cannot keep a product's sums in registers by itself.
"""

import operator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import models, overload, register_model

from nnunet_ext.networks.loops import leaf, small

WIDTH = 8  # of the narrowest vector. Wider ones are split to suit the processor.
ROWS = 4  # of a product that are summed at once
_TERMS = 64  # of a product's sums that are taken at once, so that their factors stay in the L1 cache

intrinsic: Any = numba.extending.intrinsic  # its annotation counts the typing context as an argument


class _Lanes(numba.types.Type):
    def __init__(self, width: int) -> None:
        super().__init__(f"Lanes({width})")
        self.vector = ir.VectorType(ir.FloatType(), width)


@register_model(_Lanes)
class _InRegisters(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: _Lanes) -> None:
        super().__init__(manager, lanes, lanes.vector)


def _address(context: Any, builder: Any, kind: Any, arguments: Any, lanes: _Lanes) -> Any:
    array = context.make_array(kind)(context, builder, arguments[0])
    pointer = cgutils.get_item_pointer(context, builder, kind, array, arguments[1:3])
    return builder.bitcast(pointer, lanes.vector.as_pointer())


@intrinsic
def load(_: Any, array: Any, row: Any, column: Any, lanes: Any) -> Any:
    """From `array[row, column]` on, as many as `lanes` has. Rows are contiguous; bounds go unchecked."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, array, arguments, lanes), align=4)

    return lanes(array, numba.intp, numba.intp, lanes), emit


@intrinsic
def store(_: Any, array: Any, row: Any, column: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        builder.store(arguments[3], _address(context, builder, array, arguments, lanes), align=4)

    return numba.void(array, numba.intp, numba.intp, lanes), emit


@intrinsic(prefer_literal=True)
def zeros(_: Any, width: Any) -> Any:
    lanes = _Lanes(width.literal_value)
    return lanes(width), lambda *_: lanes.vector(None)


def _define(function: Any, instruction: str) -> None:
    """Lane by lane. A number on the left stands for every lane."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(_: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            a, b = arguments
            if left != right:
                a = builder.insert_element(right.vector(None), a, cgutils.int32_t(0))
                a = builder.shuffle_vector(a, a, ir.VectorType(cgutils.int32_t, right.vector.count)(None))
            return getattr(builder, instruction)(a, b, flags=["contract"])

        return right(right if left == right else numba.float32, right), emit

    overload(function)(lambda a, b: (lambda a, b: apply(a, b)) if isinstance(b, _Lanes) else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


@leaf
def multiply(a: np.ndarray, b: np.ndarray, out: np.ndarray, adding: bool) -> None:
    """`out = a @ b`, or with `adding`, `out += a @ b`.

    `out` has a multiple of ROWS rows and of WIDTH columns. Its rows and those of `b` are contiguous.
    """
    columns = out.shape[1]
    for first in range(0, len(b), _TERMS):
        terms, onto = (first, min(len(b), first + _TERMS)), adding or first > 0
        for row in range(0, len(out), ROWS):
            for column in range(0, columns - WIDTH, 2 * WIDTH):
                _tile(a, b, out, row, column, terms, onto, zeros(16))
            if columns % (2 * WIDTH):
                _tile(a, b, out, row, columns - WIDTH, terms, onto, zeros(8))


@small
def _tile(a: Any, b: Any, out: Any, i: int, j: int, terms: tuple[int, int], adding: bool, zero: Any) -> None:
    s0 = s1 = s2 = s3 = zero
    if adding:
        s0, s1 = load(out, i, j, zero), load(out, i + 1, j, zero)
        s2, s3 = load(out, i + 2, j, zero), load(out, i + 3, j, zero)
    for term in range(*terms):
        factors, k = load(b, term, j, zero), np.uintp(term)
        s0, s1 = s0 + a[np.uintp(i), k] * factors, s1 + a[np.uintp(i + 1), k] * factors
        s2, s3 = s2 + a[np.uintp(i + 2), k] * factors, s3 + a[np.uintp(i + 3), k] * factors
    store(out, i, j, s0)
    store(out, i + 1, j, s1)
    store(out, i + 2, j, s2)
    store(out, i + 3, j, s3)
