"""A vector of float32 lanes for Numba, so that kernels use the processor's widest SIMD registers.

Kernels address two-dimensional arrays whose rows are contiguous and a multiple of LANES wide. The vector operations
have the conventional names of SIMD intrinsics. `numba.core` is used because Numba has no public CPU feature query.
"""

import hashlib
import operator
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, extending, njit, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import models, overload, register_model

_CPU_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES  # type: ignore[attr-defined]
LANES = 16 if "+avx512f" in _CPU_FEATURES else 8
FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)
INTEGER_VECTOR = ir.VectorType(ir.IntType(32), LANES)


@cache
def _hash_sources(directory: Path) -> str:
    paths = sorted({*Path(__file__).parent.glob("*.py"), *directory.glob("*.py")})
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:8]


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, and cache on disk."""
    # Numba invalidates a cached function only when its file changes. The hash in the name covers its callees' files.
    function.__qualname__ += "_" + _hash_sources(Path(function.__code__.co_filename).parent)
    return njit(cache=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)  # type: ignore[call-overload]


intrinsic: Any = extending.intrinsic  # Numba's annotation counts the typing context among a caller's arguments
compile_inline: Any = njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)  # type: ignore[call-overload]


class _VectorType(types.Type):
    pass


_VECTOR_TYPE = _VectorType("vector")
register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, FLOAT_VECTOR))


def emit_broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    first = builder.insert_element(FLOAT_VECTOR(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, INTEGER_VECTOR(None))


def _emit_vector(context: Any, builder: ir.IRBuilder, value: ir.Value, numba_type: types.Type) -> ir.Value:
    if numba_type == _VECTOR_TYPE:
        return value
    return emit_broadcast(builder, context.cast(builder, value, numba_type, types.float32))


def _emit_pointer(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    row = cgutils.pointer_add(builder, array.data, builder.mul(arguments[1], builder.extract_value(array.strides, 0)))
    return builder.bitcast(builder.gep(row, [arguments[2]]), FLOAT_VECTOR.as_pointer())


@intrinsic
def load(_: Any, array: Any, row: Any, column: Any) -> Any:
    """`array` holds float32, or unsigned integers, which are converted."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        address = _emit_pointer(context, builder, signature, arguments)
        if array.dtype == types.float32:
            return builder.load(address, align=4)
        integers = builder.bitcast(address, ir.VectorType(ir.IntType(array.dtype.bitwidth), LANES).as_pointer())
        return builder.uitofp(builder.load(integers, align=1), FLOAT_VECTOR)

    return _VECTOR_TYPE(array, types.intp, types.intp), emit_code


@intrinsic
def store(_: Any, array: Any, row: Any, column: Any, value: Any) -> Any:
    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        lanes = _emit_vector(context, builder, arguments[3], value)
        builder.store(lanes, _emit_pointer(context, builder, signature, arguments), align=4)

    return types.void(array, types.intp, types.intp, value), emit_code


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    byte_pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
    function_type = ir.FunctionType(ir.VoidType(), [byte_pointer, int32, int32, int32])
    function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type)
    builder.call(function, [builder.bitcast(pointer, byte_pointer), int32(0), int32(2), int32(1)])  # read data into L2


@intrinsic
def prefetch(_: Any, array: Any, row: Any, column: Any) -> Any:
    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        emit_prefetch(builder, _emit_pointer(context, builder, signature, arguments))

    return types.void(array, types.intp, types.intp), emit_code


def _define_lanewise(emit_instructions: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]) -> Any:
    """Return an intrinsic of two vectors. A scalar operand is broadcast."""

    @intrinsic
    def function(_: Any, left: Any, right: Any) -> Any:
        def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
            operands = (_emit_vector(context, builder, *pair) for pair in zip(arguments, signature.args, strict=True))
            return emit_instructions(builder, *operands)

        return _VECTOR_TYPE(left, right), emit_code

    return function


def _overload_operators(instruction: str, *operators: Any) -> None:
    function = _define_lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))

    def select_implementation(left: Any, right: Any) -> Any:
        return (lambda left, right: function(left, right)) if _VECTOR_TYPE in (left, right) else None

    for symbol in operators:
        overload(symbol, jit_options={"forceinline": True}, strict=False)(select_implementation)


_overload_operators("fadd", operator.add, operator.iadd)
_overload_operators("fsub", operator.sub)
_overload_operators("fmul", operator.mul)
_overload_operators("fdiv", operator.truediv)
_add_unfused = _define_lanewise(lambda builder, a, b: builder.fadd(a, b))  # never fused with a multiplication
_maximum = _define_lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))
_minimum = _define_lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a))
# Adds the integer in the low bits of b to the exponent of a.
_add_to_exponent = _define_lanewise(
    lambda builder, a, b: builder.bitcast(
        builder.add(
            builder.bitcast(a, INTEGER_VECTOR),
            builder.shl(builder.bitcast(b, INTEGER_VECTOR), INTEGER_VECTOR([23] * LANES)),
        ),
        FLOAT_VECTOR,
    )
)


_interleave_low_halves = _define_lanewise(
    lambda builder, a, b: builder.bitcast(
        builder.or_(
            builder.and_(builder.bitcast(a, INTEGER_VECTOR), INTEGER_VECTOR([0xFFFF] * LANES)),
            builder.shl(builder.bitcast(b, INTEGER_VECTOR), INTEGER_VECTOR([16] * LANES)),
        ),
        FLOAT_VECTOR,
    )
)


@intrinsic
def _store_low_halves(_: Any, array: Any, row: Any, column: Any, value: Any) -> Any:
    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        halves = builder.trunc(builder.bitcast(arguments[3], INTEGER_VECTOR), ir.VectorType(ir.IntType(16), LANES))
        address = builder.bitcast(_emit_pointer(context, builder, signature, arguments), halves.type.as_pointer())
        builder.store(halves, address, align=2)

    return types.void(array, types.intp, types.intp, _VECTOR_TYPE), emit_code


@intrinsic
def sum_lanes(_: Any, value: Any) -> Any:
    """Sum the lanes by a butterfly reduction."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        lanes = arguments[0]
        half = LANES
        while half := half // 2:
            swapped = builder.shuffle_vector(lanes, lanes, INTEGER_VECTOR([lane ^ half for lane in range(LANES)]))
            lanes = builder.fadd(lanes, swapped)
        return builder.extract_element(lanes, ir.IntType(32)(0))

    return types.float32(_VECTOR_TYPE), emit_code


@compile_inline
def zeros() -> Any:
    return _add_unfused(0.0, 0.0)


# A polynomial for 2 ** x on [-1/2, 1/2], with a relative error of 1e-7.
_EXP2_COEFFICIENTS = tuple(
    np.polynomial.Chebyshev.interpolate(np.exp2, 5, domain=[-0.5, 0.5]).convert(kind=np.polynomial.Polynomial).coef
)
_ROUNDING_OFFSET = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's low bits
_LOG2_E = float(np.log2(np.e))


@compile_inline
def store_int16(array: np.ndarray, row: int, column: int, value: Any) -> None:
    """Round `value` into an int16 `array`."""
    _store_low_halves(array, row, column, value + _ROUNDING_OFFSET)


@compile_inline
def pack_int16_pairs(first: Any, second: Any) -> Any:
    """Round both vectors. Each lane of the result holds the bits of two int16."""
    return _interleave_low_halves(first + _ROUNDING_OFFSET, second + _ROUNDING_OFFSET)


@compile_inline
def _exp2(x: Any) -> Any:
    x = _minimum(_maximum(x, -60.0), 60.0)
    rounded = _add_unfused(x, _ROUNDING_OFFSET)
    fraction = x - (rounded - _ROUNDING_OFFSET)
    c0, c1, c2, c3, c4, c5 = _EXP2_COEFFICIENTS
    square = fraction * fraction
    return _add_to_exponent(
        (c0 + c1 * fraction) + square * ((c2 + c3 * fraction) + square * (c4 + c5 * fraction)), rounded
    )


@compile_inline
def sigmoid(x: Any) -> Any:
    return 1.0 / (1.0 + _exp2(x * -_LOG2_E))


@compile_inline
def tanh(x: Any) -> Any:
    return 1.0 - 2.0 / (1.0 + _exp2(x * (2 * _LOG2_E)))


# A polynomial for log(1 + x) on [0, 1].
_LOG1P_COEFFICIENTS = tuple(
    np.polynomial.Chebyshev.interpolate(np.log1p, 7, domain=[0, 1]).convert(kind=np.polynomial.Polynomial).coef
)


@compile_inline
def softplus(x: Any, sharpness: float) -> Any:
    """log(1 + exp(`sharpness` * x)) / `sharpness`"""
    exponential = _exp2(_maximum(x, 0.0 - x) * (-sharpness * _LOG2_E))
    c0, c1, c2, c3, c4, c5, c6, c7 = _LOG1P_COEFFICIENTS
    square = exponential * exponential
    high_terms = (c4 + c5 * exponential) + square * (c6 + c7 * exponential)
    logarithm = (c0 + c1 * exponential) + square * ((c2 + c3 * exponential) + square * high_terms)
    return _maximum(x, 0.0) + logarithm * (1 / sharpness)


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


@compile_inline
def add(array: np.ndarray, row: int, column: int, value: Any) -> None:
    store(array, row, column, load(array, row, column) + value)
