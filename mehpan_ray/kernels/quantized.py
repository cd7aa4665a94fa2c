"""Matrix products in 16-bit integers, for training. A vector instruction multiplies twice as many as of float32.

Each operand has one scale, at which its longest vector along the sum has a norm of _MAX_NORM. By the Cauchy-Schwarz
inequality, no element overflows an int16 and no sum an int32. The rounding errors are like those of a GPU's TF32.
"""

from typing import NamedTuple

import numpy as np

from mehpan_ray.kernels.matmul import (
    BLOCK_ROWS,
    add_outer_products,
    apply_affine_and_prefetch,
    get_byte_range,
    get_pointer,
    get_transposed_pointer,
    multiply_blocks,
)
from mehpan_ray.kernels.simd import (
    LANES,
    compile_inline,
    compile_kernel,
    load,
    pack_int16_pairs,
    store,
    store_int16,
    sum_lanes,
    zeros,
)

_MAX_NORM = 32_000
_MAX_FLOAT_SIZE = 32  # up to this many inputs or outputs, quantizing takes longer than it saves
_MIN_SQUARED_NORM = 1e-30  # above the squares that underflow


class QuantizedMatrix(NamedTuple):
    """A matrix is its integers times `scale`."""

    pairs: np.ndarray  # each 32-bit element holds two int16 that are consecutive along the product's sum
    scale: float


class TrainingWeights(NamedTuple):
    matrix: np.ndarray
    quantized: QuantizedMatrix  # empty for a small matrix


@compile_inline
def _compute_scale(max_squared_norm: float) -> float:
    return (max_squared_norm + _MIN_SQUARED_NORM) ** 0.5 / _MAX_NORM


@compile_inline
def compute_squared_norm(matrix: np.ndarray, row: int) -> float:
    squares = zeros()
    for j in range(0, matrix.shape[1], LANES):
        squares += load(matrix, row, j) * load(matrix, row, j)
    return sum_lanes(squares)


@compile_kernel
def _quantize_rows(matrix: np.ndarray) -> QuantizedMatrix:
    """Return [row, column / 2]."""
    max_squared_norm = 0.0
    for i in range(len(matrix)):
        max_squared_norm = np.maximum(max_squared_norm, compute_squared_norm(matrix, i))  # propagates NaN
    scale = _compute_scale(max_squared_norm)
    factor = np.float32(1 / scale)
    integers = np.empty(matrix.shape, np.int16)
    for i in range(len(matrix)):
        for j in range(0, matrix.shape[1], LANES):
            store_int16(integers, i, j, load(matrix, i, j) * factor)
    return QuantizedMatrix(integers.view(np.float32), scale)


@compile_kernel
def _quantize_columns(matrix: np.ndarray) -> QuantizedMatrix:
    """Return [row / 2, column]."""
    row_count, width = matrix.shape
    squared_norms = np.zeros((1, width), np.float32)
    for i in range(0, row_count, 2):
        for j in range(0, width, LANES):
            first, second = load(matrix, i, j), load(matrix, i + 1, j) if i + 1 < row_count else zeros()
            store(squared_norms, 0, j, load(squared_norms, 0, j) + first * first + second * second)
    scale = _compute_scale(squared_norms.max())
    factor = np.float32(1 / scale)
    pairs = np.empty(((row_count + 1) // 2, width), np.float32)
    for i in range(0, row_count, 2):
        for j in range(0, width, LANES):
            first, second = load(matrix, i, j), load(matrix, i + 1, j) if i + 1 < row_count else zeros()
            store(pairs, i // 2, j, pack_int16_pairs(first * factor, second * factor))
    return QuantizedMatrix(pairs, scale)


@compile_kernel
def prepare_weights(matrix: np.ndarray) -> TrainingWeights:
    return TrainingWeights(matrix, _quantize_columns(matrix if min(matrix.shape) > _MAX_FLOAT_SIZE else matrix[:0]))


@compile_kernel
def apply_training_affine(
    out: np.ndarray, a: np.ndarray, b: TrainingWeights, addend: np.ndarray, prefetched: np.ndarray
) -> None:
    """An approximate `apply_affine_and_prefetch`. `addend` must not be empty."""
    if not len(b.quantized.pairs):
        apply_affine_and_prefetch(out, a, b.matrix, addend, prefetched)
        return
    left, right = _quantize_rows(a), b.quantized
    sizes = len(a), len(right.pairs), right.pairs.shape[1]
    pointers = get_pointer(out), get_pointer(addend), get_pointer(left.pairs), get_pointer(right.pairs)
    multiply_blocks(sizes, *pointers, get_byte_range(prefetched), left.scale * right.scale)


@compile_kernel
def add_weight_gradient(out: np.ndarray, inputs: np.ndarray, d_outputs: np.ndarray) -> None:
    """An approximate `add_outer_products`."""
    if min(out.shape) <= _MAX_FLOAT_SIZE:
        add_outer_products(out, inputs, d_outputs)
        return
    for start in range(0, len(d_outputs), BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, len(d_outputs))
        left, right = _quantize_columns(inputs[start:stop]), _quantize_columns(d_outputs[start:stop])
        sizes = len(out), len(right.pairs), out.shape[1]
        pointers = get_pointer(out), get_pointer(out), get_transposed_pointer(left.pairs), get_pointer(right.pairs)
        multiply_blocks(sizes, *pointers, get_byte_range(out[:0]), left.scale * right.scale)
