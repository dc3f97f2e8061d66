"""Explicit SIMD for Numba: a vector of float32 lanes that supports a scalar's arithmetic.

The CPU kernels are written for one channel and run on many at once, as a Triton kernel is. LLVM lowers each
operation to the CPU's instruction set (AVX-512, AVX2, NEON), so their speed does not depend on auto-vectorization.
Numba has no bfloat16, so such arrays are passed as int16.

There are two vector sizes. `load` and `store` access LANES values, which fill several registers, and check no bounds.
`load_register` and `store_register` access one register and are masked at the array's end, so rows can be any length.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, overload, register_model

from ops.cpu.launch import REGISTER_LANES, jit_inline
from ops.tiles import CHUNK

LANES = 4 * REGISTER_LANES  # with more, the scan's state spills out of AVX2's 16 registers. It must divide TILE
LOG2E = math.log2(math.e)
FLOAT = ir.FloatType()
INT = ir.IntType(32)
SHORT = ir.IntType(16)


class LanesType(types.Type):
    """The Numba type of a vector of `count` floats."""

    def __init__(self, count: int):
        super().__init__(f"lanes{count}")
        self.count = count


lanes_type = LanesType(LANES)
register_type = LanesType(REGISTER_LANES)
Lanes = Any  # for annotations: the type exists only inside compiled code
register_model(LanesType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, ir.VectorType(FLOAT, numba_type.count))
)

intrinsic: Any = numba.extending.intrinsic  # typed as Any, because callers omit the first argument


def _find_vector_type(*numba_types: Any) -> LanesType | None:
    return next((numba_type for numba_type in numba_types if isinstance(numba_type, LanesType)), None)


def _broadcast(builder: Any, value: Any, count: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT, count)(0))


def _to_vector(context: Any, builder: Any, value: Any, numba_type: Any, count: int) -> Any:
    if isinstance(numba_type, LanesType):
        return value
    return _broadcast(builder, context.cast(builder, value, numba_type, types.float32), count)


def _define_elementwise(emit: Callable[..., Any], result: LanesType | None = None) -> Any:
    """A two-argument operation from the LLVM instructions that `emit` generates. Scalars broadcast."""

    @intrinsic
    def apply_operation(typing_context: Any, a: Any, b: Any) -> Any:
        numba_type: Any = result or _find_vector_type(a, b)

        def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pairs = zip(values, signature.args, strict=True)
            return emit(builder, *(_to_vector(context, builder, *pair, numba_type.count) for pair in pairs))

        return numba_type(a, b), codegen

    return apply_operation


def _define_operator(name: str, instruction: str) -> None:
    # "contract" allows fused multiply-adds and nothing else: NaN and infinity keep their meaning.
    operation = _define_elementwise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    for symbol in (getattr(operator, name), getattr(operator, "i" + name)):
        overload(symbol, jit_options={"forceinline": True})(
            lambda a, b: (lambda a, b: operation(a, b)) if _find_vector_type(a, b) else None
        )


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(_name, _instruction)

# Both return `a` where it is NaN.
maximum = _define_elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))
minimum = _define_elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))
_as_lanes = _define_elementwise(lambda builder, a, _: a, lanes_type)
_as_register = _define_elementwise(lambda builder, a, _: a, register_type)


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
        condition, if_negative, if_nonnegative = (_to_vector(context, builder, *pair, x.count) for pair in pairs)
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
    rounded = builder.select(builder.fcmp_unordered("uno", x, x), int_vector(0x7FC0), rounded)  # NaN stays NaN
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
        x = _round_to_array_dtype(array, builder, _to_vector(context, builder, values[2], value, LANES))
        builder.store(x, _get_pointer(context, builder, array, *values[:2]), align=2)

    return types.none(array, types.intp, value), codegen


def _call_masked_intrinsic(builder: Any, operation: str, vector_type: Any, return_type: Any, *arguments: Any) -> Any:
    name = f"llvm.masked.{operation}.v{REGISTER_LANES}{'f32' if vector_type.element == FLOAT else 'i16'}.p0"
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def _check_bounds(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> tuple[Any, Any]:
    """Whether a whole register fits in the array from `offset`, and the mask of the lanes that do."""
    remaining = builder.sub(context.make_array(array_type)(context, builder, array).nitems, offset)
    indices = ir.VectorType(INT, REGISTER_LANES)(list(range(REGISTER_LANES)))
    mask = builder.icmp_signed("<", indices, _broadcast(builder, builder.trunc(remaining, INT), REGISTER_LANES))
    return builder.icmp_signed(">=", remaining, remaining.type(REGISTER_LANES)), mask


@intrinsic
def load_register(typing_context: Any, array: Any, offset: Any) -> Any:
    """array[offset : offset + REGISTER_LANES], as float32, with zeros past the array's end."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _get_pointer(context, builder, array, values[0], values[1], REGISTER_LANES)
        vector_type = address.type.pointee
        result = cgutils.alloca_once(builder, vector_type)
        fits, mask = _check_bounds(context, builder, array, *values)
        with builder.if_else(fits, likely=True) as (if_fits, otherwise):  # a mask is slow on some CPUs
            with if_fits:
                builder.store(builder.load(address, align=2), result)
            with otherwise:
                builder.store(
                    _call_masked_intrinsic(
                        builder, "load", vector_type, vector_type, address, INT(2), mask, vector_type(None)
                    ),
                    result,
                )
        return _upcast_to_float32(builder, builder.load(result))

    return register_type(array, types.intp), codegen


@intrinsic
def store_register(typing_context: Any, array: Any, offset: Any, value: Any) -> Any:
    """array[offset : offset + REGISTER_LANES] = value, truncated at the array's end."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _get_pointer(context, builder, array, values[0], values[1], REGISTER_LANES)
        x = _round_to_array_dtype(array, builder, values[2])
        fits, mask = _check_bounds(context, builder, array, *values[:2])
        with builder.if_else(fits, likely=True) as (if_fits, otherwise):
            with if_fits:
                builder.store(x, address, align=2)
            with otherwise:
                _call_masked_intrinsic(builder, "store", x.type, ir.VoidType(), x, address, INT(2), mask)

    return types.none(array, types.intp, register_type), codegen


@intrinsic
def prefetch(typing_context: Any, offset: Any, arrays: Any) -> Any:
    """Prefetch each array[offset : offset + LANES]. An offset past an array's end is safe."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT, INT, INT])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        for array, value in zip(arrays, cgutils.unpack_tuple(builder, values[1]), strict=True):
            start = builder.bitcast(_get_pointer(context, builder, array, value, values[0]), cgutils.voidptr_t)
            for byte_offset in range(
                0, LANES * array.dtype.bitwidth // 8, 64
            ):  # the arguments mean: read, L2 cache, data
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
    """Store a·b in row `row` of the scratch buffer `sums`, reduced to one register. `finish_dots` completes it."""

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
    """array[offset : offset + CHUNK] = the first CHUNK dot products, at a third of the cost of `reduce_sum`."""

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
def splat_register(value: float) -> Lanes:
    return _as_register(value, value)


@jit_inline
def exp2(x: Lanes) -> Lanes:
    """2^x with a relative error of 2e-7: a polynomial for the fraction, and exponent bits for the integer part."""
    x = minimum(maximum(x, -127), 128)  # the bounds give exactly 0 and infinity
    # Adding 1.5 * 2^23 rounds x to an integer in the mantissa's low bits. 127 is float32's exponent bias.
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
