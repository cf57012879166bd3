"""The transforms of winograd.py, as compiled loops. The channels are a multiple of WIDTH.

As tensor operations they would pass through memory once for each axis, and cost what they save.
"""

from typing import Any

import numba
import numpy as np

from nnunet_ext.networks.lanes import ROWS, WIDTH, load, multiply, store, zeros
from nnunet_ext.networks.loops import compiled, leaf, small

BLOCK, POINTS = 4, 6  # the points are 0, 1, -1, 2, -2 and infinity
OUTSIDE = -(1 << 32)  # an offset that leaves any sum of offsets negative
_TOGETHER = 8  # blocks of one task
_IN_CACHE = 32  # blocks that `convolve` takes at a time; a multiple of ROWS

G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
B_T, A, A_T = range(3)

Array = np.ndarray
Axes = tuple[Array, Array, Array]


@compiled
def spread(voxels: Array, axes: Axes, first: int, as_output: bool, out: Array) -> None:
    """From `voxels` (N, C) into `out` (points, blocks, C), for the blocks from `first` on."""
    points, blocks, channels = out.shape
    rows = out.reshape(-1, channels)
    deep, down, across = axes
    for task in numba.prange(-(-blocks // _TOGETHER)):
        cube = np.empty((points, channels), np.float32)
        for block in range(task * _TOGETHER, min(blocks, (task + 1) * _TOGETHER)):
            _spread_block(voxels, (deep, down, across), first + block, as_output, cube, rows, block, blocks)


@compiled
def gather(products: Array, axes: Axes, first: int, voxels: Array) -> None:
    """From `products` (points, blocks, C) into `voxels` (N, C)."""
    points, blocks, channels = products.shape
    rows = products.reshape(-1, channels)
    deep, down, across = axes
    for task in numba.prange(-(-blocks // _TOGETHER)):
        cube = np.empty((points, channels), np.float32)
        for block in range(task * _TOGETHER, min(blocks, (task + 1) * _TOGETHER)):
            _gather_block(voxels, (deep, down, across), first + block, cube, rows, block, blocks)


@compiled
def convolve(
    voxels: Array, axes: Axes, filters: Array, bias: Array, out: Array, x: Array, sums: Array
) -> None:
    """All steps on a few blocks at a time, which stay in one core's cache. An empty array skips its step.

    Convolves `voxels` with `filters` (points, C, K) into `out`, adding `bias` (K,). Adds their products with
    `x`, which lies on the outputs' grid, to `sums` (tasks, points, C, K).
    """
    deep, down, across = axes
    blocks, tasks = len(deep) * len(down) * len(across), len(sums)
    points, wide, other = filters.shape
    step = _IN_CACHE + 1  # a power of two would put every point into the same sets of the cache
    for task in numba.prange(tasks):
        u, v = np.empty((points, step, wide), np.float32), np.empty((points, step, other), np.float32)
        u_rows, u_cube = u.reshape(-1, wide), np.empty((points, wide), np.float32)
        v_rows, v_cube = v.reshape(-1, other), np.empty((points, other), np.float32)
        stop = blocks * (task + 1) // tasks
        for first in range(blocks * task // tasks, stop, _IN_CACHE):
            count = min(_IN_CACHE, stop - first)
            for n in range(count):
                _spread_block(voxels, (deep, down, across), first + n, False, u_cube, u_rows, n, step)
            for n in range(count if len(x) else 0):
                _spread_block(x, (deep, down, across), first + n, True, v_cube, v_rows, n, step)
            _products(u, filters, bias, v, count, len(out) > 0, sums[task])
            for n in range(count if len(out) else 0):
                _gather_block(out, (deep, down, across), first + n, v_cube, v_rows, n, step)


@leaf
def _products(
    u: Array, filters: Array, bias: Array, v: Array, count: int, convolving: bool, sums: Array
) -> None:
    rows = -(-count // ROWS) * ROWS
    for point in range(len(u)):
        if len(sums):
            multiply(u[point, :count].T, v[point, :count], sums[point], True)
        if convolving:
            multiply(u[point, :rows], filters[point], v[point, :rows], False)
    one = point_one(len(u))
    for n in range(count):
        for c in range(len(bias)):
            v[one, n, c] += bias[c]


@small
def point_one(points: int) -> int:
    """The point whose product reaches every output with weight 1."""
    return 1 + POINTS + POINTS**2 * (points == POINTS**3)


@leaf
def _spread_block(
    voxels: Array, axes: Axes, block: int, as_output: bool, cube: Array, out: Array, row: int, step: int
) -> None:
    if as_output:
        _spread_by(A, 1, voxels, axes, block, cube, out, row, step)
    else:
        _spread_by(B_T, 0, voxels, axes, block, cube, out, row, step)


@small
def _spread_by(
    matrix: int, rim: int, voxels: Array, axes: Axes, block: int, cube: Array, out: Array, row: int, step: int
) -> None:
    planes = axes[0].shape[1]
    skipped = rim if planes > 1 else 0
    for a in range(skipped, planes - skipped):
        for b in range(rim, POINTS - rim):
            _line(matrix, voxels, _in_image(axes, block, a, b), cube, _evenly((a * POINTS + b) * POINTS, 1))
    if planes > 1:
        for start in range(rim * POINTS, (POINTS - rim) * POINTS):
            _line(matrix, cube, _evenly(start, POINTS**2), cube, _evenly(start, POINTS**2))
    for a in range(planes):
        for start in range(a * POINTS**2, a * POINTS**2 + POINTS):
            _line(matrix, cube, _evenly(start, POINTS), out, _evenly(row + start * step, POINTS * step))


@leaf
def _gather_block(
    voxels: Array, axes: Axes, block: int, cube: Array, source: Array, row: int, step: int
) -> None:
    planes = axes[0].shape[1]
    for a in range(planes):
        for start in range(a * POINTS**2, a * POINTS**2 + POINTS):
            _line(A_T, source, _evenly(row + start * step, POINTS * step), cube, _evenly(start, POINTS))
    if planes > 1:
        for start in range(POINTS, (POINTS - 1) * POINTS):
            _line(A_T, cube, _evenly(start, POINTS**2), cube, _evenly(start, POINTS**2))
    skipped = int(planes > 1)
    for a in range(skipped, planes - skipped):
        for b in range(1, POINTS - 1):
            _line(A_T, cube, _evenly((a * POINTS + b) * POINTS, 1), voxels, _in_image(axes, block, a, b))


@small
def _in_image(axes: Axes, block: int, a: int, b: int) -> tuple:
    """The voxels of a block's line `b` in its plane `a`."""
    deep, down, across = axes
    rest, k = divmod(np.uint32(block), np.uint32(len(across)))
    i, j = divmod(rest, np.uint32(len(down)))
    start, x = deep[i, a] + down[j, b], across[k]
    return start + x[0], start + x[1], start + x[2], start + x[3], start + x[4], start + x[5]


@small
def _evenly(start: int, step: int) -> tuple:
    """Unsigned, which tells the compiler that none lies outside."""
    i, s = np.uintp(start), np.uintp(step)
    return i, i + s, i + np.uintp(2) * s, i + np.uintp(3) * s, i + np.uintp(4) * s, i + np.uintp(5) * s


@small
def _line(matrix: int, source: Array, i: tuple, target: Array, k: tuple) -> None:
    """Multiplies the rows `i` by a matrix, into the rows `k`. Outputs lie on the middle four."""
    for c in range(0, source.shape[1], WIDTH):
        x0, x1, x2 = _read(source, i[0], c), _read(source, i[1], c), _read(source, i[2], c)
        x3, x4, x5 = _read(source, i[3], c), _read(source, i[4], c), _read(source, i[5], c)
        if matrix == B_T:
            p, q, r, s = x4 - 4 * x2, x3 - 4 * x1, x4 - x2, x3 - x1
            y = r + 4 * (x0 - x2), p + q, p - q, r + 2 * s, r - 2 * s, x5 - x3 - 4 * s
        elif matrix == A:
            p, q, r, s = x1 + x3, x2 + x4, x1 + 4 * x3, x2 + 4 * x4
            y = x1, p + q, p - q, r + 2 * s, r - 2 * s, x4
        else:
            p, q, r, s = x1 + x2, x1 - x2, x3 + x4, x3 - x4
            y = x0, x0 + p + r, q + 2 * s, p + 4 * r, q + 8 * s + x5, x5
        for n in range(POINTS):
            if k[n] >= 0 and (matrix != A_T or 0 < n <= BLOCK):
                store(target, k[n], c, y[n])


@small
def _read(source: Array, row: int, column: int) -> Any:
    return load(source, row, column, zeros(WIDTH)) if row >= 0 else zeros(WIDTH)
