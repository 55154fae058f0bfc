"""A Numba type for a SIMD vector of doubles, with vectorized exp and log.

A person's tasks are too few for LLVM to auto-vectorize loops over them, and the C library's exp is
scalar. With the `Lanes` type, a kernel is written like scalar code and processes SIMD_WIDTH tasks
at a time. LLVM lowers the vector instructions for any CPU.

Arrays of vectors are C-contiguous float64 arrays with a last axis of length SIMD_WIDTH.
`load_lanes` and `store_lanes` address them by a flat index over all the other axes: in an array of
shape (row, column, lane), element [i, j] has the index i * column_count + j.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_jitable, register_model

# The same on every CPU, because packed arrays are pickled and kernel caches are shared.
SIMD_WIDTH = 4
type Lanes = Any

_FLOAT_VECTOR = ir.VectorType(ir.DoubleType(), SIMD_WIDTH)
_INT_VECTOR = ir.VectorType(ir.IntType(64), SIMD_WIDTH)
_FMA_FLAGS = ("contract",)  # lets LLVM fuse a multiplication and an addition

# IEEE 754 binary64.
_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023
_BITS_OF_SQRT_HALF = 0x3FE6A09E667F3BCD
_BITS_OF_ONE = 0x3FF0000000000000
_INVERSE_FOURTH_ROOT_BITS = 0x4FEB0C0000000000  # 5/4 of the bits of 1, minus a centering offset
_BITS_OF_TWO_TO_52 = 0x4330000000000000

_LOG_2_PARTS = (0.6931471803691238, 1.9082149292705877e-10)  # high and low (Cody and Waite)
_MIN_EXP_ARGUMENT = -708.0  # just above the log of the smallest normal double


class _LanesType(types.Type):
    """The Numba type of a vector of SIMD_WIDTH doubles."""

    def __init__(self) -> None:
        super().__init__(name="Lanes")


_LANES_TYPE = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    """The data model that represents `_LanesType` as an LLVM vector."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOAT_VECTOR)


def _make_float_vector(value: float) -> Any:
    return ir.Constant(_FLOAT_VECTOR, [value] * SIMD_WIDTH)


def _make_int_vector(value: int) -> Any:
    return ir.Constant(_INT_VECTOR, [value] * SIMD_WIDTH)


def _make_simd_function(emit_ir: Callable[..., Any], return_type: Any = _LANES_TYPE) -> Any:
    """Wrap `emit_ir(builder, *vectors)` as a function that jitted code can call.

    Scalar arguments are cast to float64 and broadcast to every lane.
    """

    @intrinsic
    def apply_operation(typing_context: Any, arguments: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            vectors = []
            argument_values = cgutils.unpack_tuple(builder, values[0])
            for argument_type, value in zip(arguments, argument_values, strict=True):
                if argument_type != _LANES_TYPE:
                    scalar = context.cast(builder, value, argument_type, types.float64)
                    value = _make_float_vector(0.0)
                    for lane in range(SIMD_WIDTH):
                        value = builder.insert_element(value, scalar, ir.IntType(32)(lane))
                vectors.append(value)
            return emit_ir(builder, *vectors)

        return return_type(arguments), generate_code

    def call_operation(*arguments: Any) -> Any:
        raise TypeError("SIMD functions can be called only from Numba-compiled code.")

    overload(call_operation)(lambda *arguments: lambda *arguments: apply_operation(arguments))
    return call_operation


def _register_operators(instruction: str, *python_operators: Any) -> None:
    """Lower `python_operators` to the LLVM `instruction` when either operand is a vector."""
    apply_instruction = _make_simd_function(
        lambda builder, x, y: getattr(builder, instruction)(x, y, flags=_FMA_FLAGS)
    )
    for python_operator in python_operators:
        overload(python_operator)(
            lambda x, y: (lambda x, y: apply_instruction(x, y)) if _LANES_TYPE in (x, y) else None
        )


_register_operators("fadd", operator.add, operator.iadd)
_register_operators("fsub", operator.sub, operator.isub)
_register_operators("fmul", operator.mul, operator.imul)
_register_operators("fdiv", operator.truediv)


def _emit_polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    """Emit sum_n coefficients[n] * x**n by Estrin's scheme.

    Its dependency chains are shorter than those of Horner's rule, which keeps the pipeline full.
    """
    terms = [_make_float_vector(coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        paired_terms = [
            builder.fadd(low, builder.fmul(high, x, flags=_FMA_FLAGS), flags=_FMA_FLAGS)
            for low, high in zip(terms[::2], terms[1::2], strict=False)
        ]
        terms = paired_terms + terms[2 * len(paired_terms) :]
        x = builder.fmul(x, x)
    return terms[0]


def _emit_exp(builder: Any, x: Any) -> Any:
    """Emit exp(x) for x <= 709, accurate to about 2 ulp.

    With n = round(x / log 2), exp(x) = 2**n * exp(x - n log 2), and the second factor is a Taylor
    polynomial. The result is exactly 0 below `_MIN_EXP_ARGUMENT`, including at -inf.
    """
    # Adding this rounds to an integer, and leaves the biased exponent of 2**n in the low bits.
    rounding_offset = _make_float_vector(1.5 * 2.0**_MANTISSA_BITS + _EXPONENT_BIAS)
    scaled = builder.fmul(x, _make_float_vector(1 / math.log(2)), flags=_FMA_FLAGS)
    shifted = builder.fadd(scaled, rounding_offset, flags=_FMA_FLAGS)
    exponent = builder.fsub(shifted, rounding_offset)

    remainder = x
    for log_2_part in _LOG_2_PARTS:
        product = builder.fmul(exponent, _make_float_vector(log_2_part), flags=_FMA_FLAGS)
        remainder = builder.fsub(remainder, product, flags=_FMA_FLAGS)
    series = _emit_polynomial(builder, remainder, [1 / math.factorial(n) for n in range(13)])

    scale_bits = builder.shl(
        builder.bitcast(shifted, _INT_VECTOR), _make_int_vector(_MANTISSA_BITS)
    )
    scale = builder.bitcast(scale_bits, _FLOAT_VECTOR)
    underflows = builder.fcmp_ordered("<", x, _make_float_vector(_MIN_EXP_ARGUMENT))
    return builder.select(underflows, _make_float_vector(0.0), builder.fmul(series, scale))


def _emit_log(builder: Any, x: Any) -> Any:
    """Emit log(x) for positive normal x. NaN is propagated.

    With x = 2**n * m and m in [sqrt(1/2), sqrt(2)), log(x) = n log 2 + 2 atanh((m - 1) / (m + 1)),
    and atanh is a Taylor polynomial.
    """
    bits = builder.add(
        builder.bitcast(x, _INT_VECTOR), _make_int_vector(_BITS_OF_ONE - _BITS_OF_SQRT_HALF)
    )

    # Convert the exponent to a double by writing it into the mantissa of 2**52.
    exponent_bits = builder.lshr(bits, _make_int_vector(_MANTISSA_BITS))
    biased_exponent = builder.bitcast(
        builder.or_(exponent_bits, _make_int_vector(_BITS_OF_TWO_TO_52)), _FLOAT_VECTOR
    )
    exponent = builder.fsub(
        biased_exponent, _make_float_vector(2.0**_MANTISSA_BITS + _EXPONENT_BIAS)
    )

    mantissa_bits = builder.and_(bits, _make_int_vector(2**_MANTISSA_BITS - 1))
    mantissa = builder.bitcast(
        builder.add(mantissa_bits, _make_int_vector(_BITS_OF_SQRT_HALF)), _FLOAT_VECTOR
    )
    numerator = builder.fsub(mantissa, _make_float_vector(1.0))
    denominator = builder.fadd(mantissa, _make_float_vector(1.0))
    ratio = builder.fdiv(numerator, denominator)
    series = _emit_polynomial(
        builder, builder.fmul(ratio, ratio), [2 / (2 * n + 1) for n in range(10)]
    )

    log_mantissa = builder.fmul(ratio, series, flags=_FMA_FLAGS)
    log_scale = builder.fmul(exponent, _make_float_vector(math.log(2)))
    log_x = builder.fadd(log_mantissa, log_scale, flags=_FMA_FLAGS)
    is_nan = builder.fcmp_unordered("uno", x, x)
    return builder.select(is_nan, x, log_x)


def _emit_inverse_fourth_root(builder: Any, x: Any) -> Any:
    """Emit x**(-1/4) for positive normal x, accurate to about 2 ulp.

    Integer arithmetic on the exponent gives y within 3.2%. With e = 1 - x y**4, the exact result is
    y (1 - e)**(-1/4), and each step applies that series to the third order. This is twice as fast
    as two square roots.
    """
    quarter_bits = builder.lshr(builder.bitcast(x, _INT_VECTOR), _make_int_vector(2))
    y = builder.bitcast(
        builder.sub(_make_int_vector(_INVERSE_FOURTH_ROOT_BITS), quarter_bits), _FLOAT_VECTOR
    )
    for _ in range(2):
        square = builder.fmul(y, y)
        product = builder.fmul(builder.fmul(x, square), square, flags=_FMA_FLAGS)
        error = builder.fsub(_make_float_vector(1.0), product, flags=_FMA_FLAGS)
        series = _make_float_vector(15 / 128)
        for coefficient in (5 / 32, 1 / 4):
            scaled = builder.fmul(series, error, flags=_FMA_FLAGS)
            series = builder.fadd(scaled, _make_float_vector(coefficient), flags=_FMA_FLAGS)
        correction = builder.fmul(builder.fmul(y, error), series, flags=_FMA_FLAGS)
        y = builder.fadd(y, correction, flags=_FMA_FLAGS)
    return y


def _emit_sum(builder: Any, x: Any) -> Any:
    """Emit the pairwise sum of the lanes of `x`."""
    partial_sums = [builder.extract_element(x, ir.IntType(32)(lane)) for lane in range(SIMD_WIDTH)]
    while len(partial_sums) > 1:
        partial_sums = [
            builder.fadd(low, high)
            for low, high in zip(partial_sums[::2], partial_sums[1::2], strict=True)
        ]
    return partial_sums[0]


def _wrap_llvm_intrinsic(name: str) -> Any:
    """Return a SIMD function that calls the unary intrinsic `llvm.<name>`."""
    function_type = ir.FunctionType(_FLOAT_VECTOR, [_FLOAT_VECTOR])
    symbol = f"llvm.{name}.v{SIMD_WIDTH}f64"
    return _make_simd_function(
        lambda builder, x: builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, symbol), [x]
        )
    )


simd_splat = _make_simd_function(lambda builder, x: x)  # broadcasts a scalar to every lane
simd_exp = _make_simd_function(_emit_exp)
simd_log = _make_simd_function(_emit_log)
simd_inverse_fourth_root = _make_simd_function(_emit_inverse_fourth_root)
simd_sqrt = _wrap_llvm_intrinsic("sqrt")
simd_abs = _wrap_llvm_intrinsic("fabs")
reduce_sum = _make_simd_function(_emit_sum, types.float64)
simd_max = _make_simd_function(
    lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y)
)
select_if_less = _make_simd_function(
    lambda builder, x, y, if_true, if_false: builder.select(
        builder.fcmp_ordered("<", x, y), if_true, if_false
    )
)
select_if_equal = _make_simd_function(
    lambda builder, x, y, if_true, if_false: builder.select(
        builder.fcmp_ordered("==", x, y), if_true, if_false
    )
)


@register_jitable
def allocate_aligned(shape: tuple[int, ...], zero_fill: bool = True) -> Any:
    """Allocate an array (*shape, SIMD_WIDTH) in which no vector straddles two cache lines."""
    element_count = SIMD_WIDTH
    for length in shape:
        element_count *= length
    padded_count = element_count + SIMD_WIDTH
    buffer = np.zeros(padded_count) if zero_fill else np.empty(padded_count)
    offset = -np.int64(buffer.ctypes.data) // 8 % SIMD_WIDTH
    return buffer[offset : offset + element_count].reshape((*shape, SIMD_WIDTH))


def _emit_vector_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Emit the address of vector number `values[1]` in the array `values[0]`."""
    data_pointer = context.make_array(signature.args[0])(context, builder, values[0]).data
    index = context.cast(builder, values[1], signature.args[1], types.intp)
    return builder.gep(builder.bitcast(data_pointer, _FLOAT_VECTOR.as_pointer()), [index])


@intrinsic
def load_lanes(typing_context: Any, array: Any, index: Any) -> Any:
    """Load the vector at the flat `index` of a contiguous `array`. Bounds are not checked."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_emit_vector_pointer(context, builder, signature, values), align=8)

    return _LANES_TYPE(array, index), generate_code


@intrinsic
def store_lanes(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store `vector` at the flat `index` of a contiguous `array`. Bounds are not checked."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _emit_vector_pointer(context, builder, signature, values), align=8)

    return types.void(array, index, _LANES_TYPE), generate_code


@intrinsic
def transpose_tile(typing_context: Any, tile: Any) -> Any:
    """Transpose a contiguous (SIMD_WIDTH, SIMD_WIDTH) array in place.

    Each of log2(SIMD_WIDTH) passes interleaves the first half of the rows with the second half.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data_pointer = context.make_array(tile)(context, builder, values[0]).data
        base_pointer = builder.bitcast(data_pointer, _FLOAT_VECTOR.as_pointer())
        half_width = SIMD_WIDTH // 2
        pointers = [builder.gep(base_pointer, [ir.IntType(32)(row)]) for row in range(SIMD_WIDTH)]
        rows = [builder.load(pointer, align=8) for pointer in pointers]

        interleaved = [lane // 2 + lane % 2 * SIMD_WIDTH for lane in range(2 * SIMD_WIDTH)]
        mask_type = ir.VectorType(ir.IntType(32), SIMD_WIDTH)
        masks = [
            ir.Constant(mask_type, indices)
            for indices in (interleaved[:SIMD_WIDTH], interleaved[SIMD_WIDTH:])
        ]
        for _ in range(half_width.bit_length()):
            row_pairs = zip(rows[:half_width], rows[half_width:], strict=True)
            rows = [
                builder.shuffle_vector(upper_row, lower_row, mask)
                for upper_row, lower_row in row_pairs
                for mask in masks
            ]

        for row, pointer in zip(rows, pointers, strict=True):
            builder.store(row, pointer, align=8)

    return types.void(tile), generate_code
