"""Explicit SIMD for Numba: a vector of float32 lanes that supports a scalar's arithmetic.

The CPU kernels are written for one channel and run on many at once, as a Triton kernel is. LLVM
lowers each operation to the CPU's instruction set (AVX-512, AVX2, NEON), so their speed does not
depend on auto-vectorization. Numba has no bfloat16, so such arrays are passed as int16.

`load` and `store` access LANES values, which fill several registers, and check no bounds.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, overload, register_model

from ops.cpu import REGISTER_LANES, jit_inline
from ops.layout import CHUNK

LANES = 4 * REGISTER_LANES  # more would spill the scan's state on AVX2. It must divide TILE
LOG2E = math.log2(math.e)
FLOAT = ir.FloatType()
INT = ir.IntType(32)
SHORT = ir.IntType(16)


class LanesType(types.Type):
    """The Numba type of a vector of LANES floats."""


lanes_type = LanesType("lanes")
Lanes = Any  # for annotations: the type exists only inside compiled code
register_model(LanesType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, ir.VectorType(FLOAT, LANES))
)

intrinsic: Any = numba.extending.intrinsic  # typed as Any, because callers omit the first argument


def _to_vector(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    """A scalar is broadcast to every lane."""
    if numba_type == lanes_type:
        return value
    scalar = context.cast(builder, value, numba_type, types.float32)
    first = builder.insert_element(ir.VectorType(FLOAT, LANES)(None), scalar, INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT, LANES)(0))


def _define_elementwise(emit: Callable[..., Any]) -> Any:
    """A two-argument operation from the LLVM instructions that `emit` generates."""

    @intrinsic
    def apply_operation(typing_context: Any, a: Any, b: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pairs = zip(values, signature.args, strict=True)
            return emit(builder, *(_to_vector(context, builder, *pair) for pair in pairs))

        return lanes_type(a, b), codegen

    return apply_operation


def _define_operator(name: str, instruction: str) -> None:
    # "contract" allows fused multiply-adds and nothing else: NaN and infinity keep their meaning.
    operation = _define_elementwise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    for symbol in (getattr(operator, name), getattr(operator, "i" + name)):
        overload(symbol, jit_options={"forceinline": True})(
            lambda a, b: (lambda a, b: operation(a, b)) if lanes_type in (a, b) else None
        )


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(_name, _instruction)

# Both return `a` where it is NaN.
maximum = _define_elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))
minimum = _define_elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))
_as_lanes = _define_elementwise(lambda builder, a, _: a)


def _shift_to_floats(builder: Any, integers: Any, bits: int) -> Any:
    """Shift `integers` left by `bits`, and reinterpret the result as floats."""
    return builder.bitcast(builder.shl(integers, integers.type(bits)), ir.VectorType(FLOAT, integers.type.count))


def _bitcast_to_int(builder: Any, x: Any) -> Any:
    return builder.bitcast(x, ir.VectorType(INT, x.type.count))


_shift_into_exponent = _define_elementwise(
    lambda builder, a, _: _shift_to_floats(builder, _bitcast_to_int(builder, a), 23)
)


@intrinsic
def where_negative(typing_context: Any, x: Any, a: Any, b: Any) -> Any:
    """a where x < 0, else b."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        condition, if_negative, if_nonnegative = (_to_vector(context, builder, *pair) for pair in pairs)
        return builder.select(builder.fcmp_ordered("<", condition, condition.type(0.0)), if_negative, if_nonnegative)

    return x(x, a, b), codegen


def _get_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, count: int = LANES) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    vector_type = ir.VectorType(SHORT if array_type.dtype == types.int16 else FLOAT, count)
    return builder.bitcast(builder.gep(data, [offset]), vector_type.as_pointer())


def _upcast_to_float32(builder: Any, x: Any) -> Any:
    """bfloat16 is the upper half of a float32."""
    if x.type.element == FLOAT:
        return x
    return _shift_to_floats(builder, builder.zext(x, ir.VectorType(INT, x.type.count)), 16)


def _round_to_array_dtype(array: Any, builder: Any, x: Any) -> Any:
    """Round x to the array's dtype: to nearest, ties to even, for bfloat16."""
    if array.dtype != types.int16:
        return x
    bits = _bitcast_to_int(builder, x)
    int_vector = bits.type
    rounding_bias = builder.add(builder.and_(builder.lshr(bits, int_vector(16)), int_vector(1)), int_vector(0x7FFF))
    rounded = builder.lshr(builder.add(bits, rounding_bias), int_vector(16))
    # NaN stays NaN.
    rounded = builder.select(builder.fcmp_unordered("uno", x, x), int_vector(0x7FC0), rounded)
    return builder.trunc(rounded, ir.VectorType(SHORT, int_vector.count))


@intrinsic
def load(typing_context: Any, array: Any, offset: Any) -> Any:
    """array[offset : offset + LANES], as float32."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _upcast_to_float32(builder, builder.load(_get_pointer(context, builder, array, *values), align=2))

    return lanes_type(array, types.intp), codegen


@intrinsic
def store(typing_context: Any, array: Any, offset: Any, value: Any) -> Any:
    """array[offset : offset + LANES] = value"""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        x = _round_to_array_dtype(array, builder, _to_vector(context, builder, values[2], value))
        builder.store(x, _get_pointer(context, builder, array, *values[:2]), align=2)

    return types.none(array, types.intp, value), codegen


@intrinsic
def prefetch(typing_context: Any, offset: Any, arrays: Any) -> Any:
    """Prefetch each array[offset : offset + LANES]. An offset past an array's end is safe."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT, INT, INT])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        for array, value in zip(arrays, cgutils.unpack_tuple(builder, values[1]), strict=True):
            start = builder.bitcast(_get_pointer(context, builder, array, value, values[0]), cgutils.voidptr_t)
            for byte_offset in range(0, LANES * array.dtype.bitwidth // 8, 64):
                # The last arguments mean: read, L2 cache, data.
                builder.call(function, [builder.gep(start, [INT(byte_offset)]), INT(0), INT(2), INT(1)])

    return types.none(types.intp, arrays), codegen


def _shuffle(builder: Any, a: Any, b: Any, indices: range) -> Any:
    """Select `indices` from the concatenation of a and b."""
    return builder.shuffle_vector(a, b, ir.VectorType(INT, len(indices))(list(indices)))


def _define_reduction(combine: Callable[..., Any]) -> Any:
    @intrinsic
    def reduce(typing_context: Any, x: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            x = values[0]
            while (half := x.type.count // 2) > 0:
                x = combine(
                    builder, _shuffle(builder, x, x, range(half)), _shuffle(builder, x, x, range(half, 2 * half))
                )
            return builder.extract_element(x, INT(0))

        return types.float32(x), codegen

    return reduce


reduce_sum = _define_reduction(lambda builder, a, b: builder.fadd(a, b))
reduce_max = _define_reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))


@intrinsic
def start_dot(typing_context: Any, sums: Any, row: Any, a: Any, b: Any) -> Any:
    """Store a·b, reduced to one register, in row `row` of `sums`. `finish_dots` completes it."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        partial_sum = None
        for start in range(0, LANES, REGISTER_LANES):
            pair = (_shuffle(builder, x, x, range(start, start + REGISTER_LANES)) for x in values[2:])
            product = builder.fmul(*pair, flags=["contract"])
            partial_sum = builder.fadd(partial_sum, product, flags=["contract"]) if partial_sum else product
        offset = builder.mul(values[1], values[1].type(REGISTER_LANES))
        builder.store(partial_sum, _get_pointer(context, builder, sums, values[0], offset, REGISTER_LANES), align=4)

    return types.none(sums, types.intp, lanes_type, lanes_type), codegen


@intrinsic
def finish_dots(typing_context: Any, sums: Any, array: Any, offset: Any) -> Any:
    """array[offset : offset + CHUNK] = CHUNK dot products, at a third of `reduce_sum`'s cost."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        x = builder.load(_get_pointer(context, builder, sums, values[0], INT(0), CHUNK * REGISTER_LANES), align=4)
        while x.type.count > CHUNK:  # add adjacent pairs of lanes
            count = x.type.count
            x = builder.fadd(_shuffle(builder, x, x, range(0, count, 2)), _shuffle(builder, x, x, range(1, count, 2)))
        builder.store(x, _get_pointer(context, builder, array, values[1], values[2], CHUNK), align=4)

    return types.none(sums, array, types.intp), codegen


@intrinsic(prefer_literal=True)
def allocate_scratch(typing_context: Any, row_count: Any) -> Any:
    """A stack buffer of `row_count` (a constant) vectors, to `load` and `store` at row * LANES."""
    array_type = types.Array(types.float32, 1, "C")

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        memory = cgutils.alloca_once(builder, ir.VectorType(FLOAT, LANES), size=row_count.literal_value)
        array = context.make_array(array_type)(context, builder)
        array.data = builder.bitcast(memory, array.data.type)
        return array._getvalue()

    return (array_type(row_count), codegen) if isinstance(row_count, types.IntegerLiteral) else None


@jit_inline
def splat(value: float) -> Lanes:
    return _as_lanes(value, value)


@jit_inline
def exp2(x: Lanes) -> Lanes:
    """2^x to 2e-7: a polynomial for the fraction, and exponent bits for the integer part."""
    x = minimum(maximum(x, -127), 128)  # the bounds give exactly 0 and infinity
    # Adding 1.5 * 2^23 rounds x into the mantissa's low bits. 127 is float32's exponent bias.
    rounded = x + (1.5 * 2**23 + 127)
    f = x - (rounded - (1.5 * 2**23 + 127))
    polynomial = 1 + f * (0.693146978 + f * (0.240222421 + f * (0.055507337 + f * (0.009671513 + f * 0.001326473))))
    return _shift_into_exponent(rounded, 0) * polynomial


@jit_inline
def sigmoid(x: Lanes) -> Lanes:
    return 1 / (1 + exp2(x * -LOG2E))


@jit_inline
def silu_and_derivative(x: Lanes) -> tuple[Lanes, Lanes]:
    s = sigmoid(x)
    return x * s, s * (1 + x * (1 - s))
