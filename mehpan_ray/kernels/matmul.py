"""Register-blocked matrix products.

A recurrence makes thousands of products of a few rows each, for which a BLAS call spends much of its time packing the
operands. These kernels read them in place, and the order of each sum depends on neither the BLAS build nor the number
of rows. The width of `b` and of `out` must be a multiple of LANES.
"""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from mehpan_ray.kernels.simd import (
    FLOAT_VECTOR,
    INTEGER_VECTOR,
    LANES,
    add,
    compile_inline,
    compile_kernel,
    emit_broadcast,
    emit_prefetch,
    intrinsic,
    load,
)

TILE_ROWS = 6
TILE_VECTORS = 4 if LANES == 16 else 2  # a tile's accumulators fill all but a few of the vector registers
BLOCK_ROWS = 16 * TILE_ROWS  # the rows that a kernel processes at a time, so that they stay in cache between its passes
_BLOCK_DEPTH = 128
_CACHE_LINE_BYTES = 64
_FLOAT_BYTES = 4


class _MatrixPointer(NamedTuple):
    """The strides are in bytes."""

    address: int
    row_stride: int
    column_stride: int


class _TileOperands(NamedTuple):
    """The arguments of one tile, as LLVM values. Addresses are integers, and strides are in bytes."""

    depth: ir.Value
    out: ir.Value
    out_row_stride: ir.Value
    addend: ir.Value  # 0 for a matrix of zeros
    addend_row_stride: ir.Value
    a: ir.Value
    a_row_stride: ir.Value
    a_column_stride: ir.Value
    b: ir.Value
    b_row_stride: ir.Value
    prefetch_address: ir.Value
    prefetch_stride: ir.Value


def _emit_pair_products(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    """Return the int32 dot product of the two int16 in each lane. LLVM selects one instruction, such as `pmaddwd`."""
    narrow, wide = (ir.VectorType(ir.IntType(bit_count), 2 * LANES) for bit_count in (16, 32))
    products = builder.mul(*(builder.sext(builder.bitcast(operand, narrow), wide) for operand in (left, right)))
    even, odd = (INTEGER_VECTOR(list(range(start, 2 * LANES, 2))) for start in (0, 1))
    return builder.add(*(builder.shuffle_vector(products, products, indices) for indices in (even, odd)))


def _emit_tile(
    builder: ir.IRBuilder, row_count: int, vector_count: int, operands: _TileOperands, scale: ir.Value | None
) -> None:
    """With a `scale`, each element of `a` and `b` is a pair of int16, and the integer sums are multiplied by it."""
    int8 = ir.IntType(8)

    def emit_pointer(
        address: ir.Value, stride: ir.Value, row: int, vector: int = 0, element_type: ir.Type = FLOAT_VECTOR
    ) -> ir.Value:
        base = builder.inttoptr(address, int8.as_pointer())
        offset = builder.add(builder.mul(stride, stride.type(row)), stride.type(_FLOAT_BYTES * LANES * vector))
        return builder.bitcast(builder.gep(base, [offset]), element_type.as_pointer())

    def emit_advance(address: ir.Value, stride: ir.Value, index: ir.Value) -> ir.Value:
        return builder.add(address, builder.mul(stride, index))

    def emit_addend(row: int, vector: int) -> ir.Value:
        return builder.load(emit_pointer(operands.addend, operands.addend_row_stride, row, vector), align=4)

    def emit_multiply_add(left: ir.Value, right: ir.Value, addend: ir.Value) -> ir.Value:
        return builder.fadd(addend, builder.fmul(left, right, flags=["contract"]), flags=["contract"])

    zero = FLOAT_VECTOR(None) if scale is None else INTEGER_VECTOR(None)
    sums = {index: cgutils.alloca_once_value(builder, zero) for index in product(range(row_count), range(vector_count))}
    if scale is None:
        with builder.if_then(cgutils.is_not_null(builder, operands.addend)):
            for (i, j), accumulator in sums.items():
                builder.store(emit_addend(i, j), accumulator)
    with cgutils.for_range(builder, operands.depth) as loop:
        a_column = emit_advance(operands.a, operands.a_column_stride, loop.index)
        b_row = emit_advance(operands.b, operands.b_row_stride, loop.index)
        prefetch_address = emit_advance(operands.prefetch_address, operands.prefetch_stride, loop.index)
        emit_prefetch(builder, emit_pointer(prefetch_address, operands.prefetch_stride, 0))
        right = [builder.load(emit_pointer(b_row, operands.b_row_stride, 0, j), align=4) for j in range(vector_count)]
        for i in range(row_count):
            scalar = builder.load(emit_pointer(a_column, operands.a_row_stride, i, element_type=ir.FloatType()))
            left = emit_broadcast(builder, scalar)
            for j in range(vector_count):
                total = builder.load(sums[i, j])
                if scale is None:
                    builder.store(emit_multiply_add(left, right[j], total), sums[i, j])
                else:
                    builder.store(builder.add(total, _emit_pair_products(builder, left, right[j])), sums[i, j])
    for (i, j), accumulator in sums.items():
        total = builder.load(accumulator)
        if scale is not None:
            integer_sum = builder.sitofp(total, FLOAT_VECTOR)
            total = emit_multiply_add(integer_sum, emit_broadcast(builder, scale), emit_addend(i, j))
        builder.store(total, emit_pointer(operands.out, operands.out_row_stride, i, j), align=4)


@intrinsic
def _multiply_tile(_: Any, row_count: Any, vector_count: Any, operands: Any, scale: Any) -> Any:
    """Accumulate one tile in registers, with an unrolled loop for each size. `operands` has `_TileOperands`' order."""
    is_quantized = scale != types.none

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        row_count, vector_count, operand_tuple, scale = arguments
        operands = _TileOperands(*cgutils.unpack_tuple(builder, operand_tuple))
        size_key = builder.add(builder.shl(row_count, row_count.type(2)), vector_count)
        exit_block = builder.append_basic_block()
        switch = builder.switch(size_key, exit_block)
        for height, width in product(range(1, TILE_ROWS + 1), range(1, TILE_VECTORS + 1)):
            case_block = builder.append_basic_block()
            switch.add_case(size_key.type(4 * height + width), case_block)
            builder.position_at_end(case_block)
            _emit_tile(builder, height, width, operands, scale if is_quantized else None)
            builder.branch(exit_block)
        builder.position_at_end(exit_block)

    operands_type = types.UniTuple(types.intp, len(_TileOperands._fields))
    return types.void(types.intp, types.intp, operands_type, types.float32 if is_quantized else types.none), emit_code


@compile_kernel
def multiply_blocks(
    sizes: tuple[int, int, int],
    out: _MatrixPointer,
    addend: _MatrixPointer,
    a: _MatrixPointer,
    b: _MatrixPointer,
    prefetch_range: tuple[int, int],
    scale: float | None,
) -> None:
    """out = a @ b + addend. An `addend` at address 0 is all zeros.

    With a `scale`, the elements of `a` and `b` are pairs of int16 along the depth, and `addend` is required.
    """
    row_count, depth, width = sizes
    prefetch_address, prefetch_bytes = prefetch_range
    iteration_count = max(1, depth * -(-row_count // TILE_ROWS) * -(-width // (TILE_VECTORS * LANES)))
    prefetch_stride = min(_CACHE_LINE_BYTES, -(-prefetch_bytes // iteration_count))
    for start in range(0, row_count, BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, row_count)
        for k in range(0, max(depth, 1), _BLOCK_DEPTH):
            block_addend = addend if k == 0 else out
            block_depth = min(_BLOCK_DEPTH, depth - k)
            for j in range(0, width, TILE_VECTORS * LANES):
                vector_count = min(TILE_VECTORS, (width - j) // LANES)
                column_offset = _FLOAT_BYTES * j
                for i in range(start, stop, TILE_ROWS):
                    addend_offset = i * block_addend.row_stride + column_offset
                    operands = (
                        block_depth,
                        out.address + i * out.row_stride + column_offset,
                        out.row_stride,
                        block_addend.address + addend_offset if block_addend.address else 0,
                        block_addend.row_stride,
                        a.address + i * a.row_stride + k * a.column_stride,
                        a.row_stride,
                        a.column_stride,
                        b.address + k * b.row_stride + column_offset,
                        b.row_stride,
                        prefetch_address,
                        prefetch_stride,
                    )
                    prefetch_address += prefetch_stride * block_depth
                    _multiply_tile(min(TILE_ROWS, stop - i), vector_count, operands, scale)


@compile_inline
def get_pointer(matrix: np.ndarray) -> _MatrixPointer:
    """A single row has stride 0, so that it is broadcast."""
    address: Any = np.intp(matrix.ctypes.data)
    return _MatrixPointer(address, matrix.strides[0] if len(matrix) > 1 else 0, matrix.strides[1])


@compile_inline
def get_transposed_pointer(matrix: np.ndarray) -> _MatrixPointer:
    address, row_stride, column_stride = get_pointer(matrix)
    return _MatrixPointer(address, column_stride, row_stride)


@compile_inline
def get_byte_range(array: np.ndarray) -> tuple[Any, int]:
    """Return the address and the size in bytes."""
    return np.intp(array.ctypes.data), array.nbytes


@compile_kernel
def multiply_matrices(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """out = a @ b"""
    sizes = len(a), len(b), b.shape[1]
    addend = _MatrixPointer(0, 0, 0)
    multiply_blocks(sizes, get_pointer(out), addend, get_pointer(a), get_pointer(b), get_byte_range(out[:0]), None)


@compile_inline
def apply_affine_and_prefetch(
    out: np.ndarray, a: np.ndarray, b: np.ndarray, addend: np.ndarray, prefetched: np.ndarray
) -> None:
    """`apply_affine`, which also loads `prefetched` into the cache, since a product leaves the memory bus idle.

    An empty `addend` adds nothing.
    """
    sizes = len(a), len(b), b.shape[1]
    prefetch_range = get_byte_range(prefetched)
    addend_pointer = get_pointer(addend) if len(addend) else _MatrixPointer(0, 0, 0)
    multiply_blocks(sizes, get_pointer(out), addend_pointer, get_pointer(a), get_pointer(b), prefetch_range, None)


@compile_kernel
def apply_affine(out: np.ndarray, a: np.ndarray, b: np.ndarray, addend: np.ndarray) -> None:
    """out = a @ b + addend, where `addend` is one row, or `out` itself"""
    apply_affine_and_prefetch(out, a, b, addend, out[:0])


@compile_kernel
def add_outer_products(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """out += a.T @ b: the gradient of a weight matrix, from its inputs and the gradient of its outputs"""
    sizes = len(out), len(b), b.shape[1]
    out_pointer = get_pointer(out)
    multiply_blocks(
        sizes, out_pointer, out_pointer, get_transposed_pointer(a), get_pointer(b), get_byte_range(out[:0]), None
    )


@compile_kernel
def add_rows(out: np.ndarray, rows: np.ndarray) -> None:
    """out[0] += rows.sum(0): the gradient of a bias"""
    for i in range(len(rows)):
        for j in range(0, rows.shape[1], LANES):
            add(out, 0, j, load(rows, i, j))


@compile_kernel
def transpose_matrix(out: np.ndarray, matrix: np.ndarray) -> None:
    for start in range(0, len(matrix), LANES):
        for j in range(matrix.shape[1]):
            for i in range(LANES):
                out[j, start + i] = matrix[start + i, j]
