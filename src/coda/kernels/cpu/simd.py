"""The vector code of the CPU kernel, as numba intrinsics over raw addresses.

It is generic LLVM vector IR, which LLVM lowers to whatever the host has (AVX2, AVX-512, NEON).
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

FLOAT32, FLOAT16, BFLOAT16, FLOAT8 = range(4)
ITEM_BYTES = (4, 2, 2, 1)
LANES = 16
"""Columns in a panel: one cache line of float32."""
TILE = 2 * LANES
"""Tokens whose keys and values are stored, and multiplied, together."""
MAX_ROWS = 6
"""Rows of one `matmul`: six panels of sums fill 12 of AVX2's 16 registers."""
STREAMS = 4
"""Runs of memory that are prefetched side by side."""
LINE_BYTES = 64

_F32, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_PANEL = ir.VectorType(_F32, LANES)
_EXP2 = np.polynomial.Chebyshev.interpolate(np.exp2, 5, [-0.5, 0.5]).convert(
    kind=np.polynomial.Polynomial
)


def _at(builder: ir.IRBuilder, address: ir.Value, offset: int, kind: ir.Type) -> ir.Value:
    base = builder.inttoptr(address, ir.IntType(8).as_pointer())
    return builder.bitcast(builder.gep(base, [_I64(offset)]), kind.as_pointer())


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _pick(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.VectorType(_I32, len(lanes))(list(lanes)))


def _splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    first = builder.insert_element(_PANEL(ir.Undefined), scalar, _I32(0))
    return _pick(builder, first, first, [0] * LANES)


def _fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", _PANEL, a, b, c)


def _load(builder: ir.IRBuilder, address: ir.Value, offset: int, kind: int = FLOAT32) -> ir.Value:
    if kind == FLOAT32:
        return builder.load(_at(builder, address, offset, _PANEL), align=4)
    if kind == FLOAT16:
        halves = ir.VectorType(ir.HalfType(), LANES)
        return builder.fpext(builder.load(_at(builder, address, offset, halves), align=2), _PANEL)
    if kind == FLOAT8:
        # Moved into a float16's fields, an E4M3 reads as a 256th of its value.
        narrow, words = (ir.VectorType(ir.IntType(bits), LANES) for bits in (8, 16))
        wide = builder.sext(builder.load(_at(builder, address, offset, narrow), align=1), words)
        bits = builder.and_(builder.shl(wide, words(7)), words(~0x4000))
        halves = builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES))
        return builder.fmul(builder.fpext(halves, _PANEL), _PANEL(256.0))
    # Lanes i and i + 8 share a word (see `cache.lane`), so widening is one shift and one mask.
    words = ir.VectorType(_I32, LANES // 2)
    pairs = builder.load(_at(builder, address, offset, words), align=2)
    low, high = builder.shl(pairs, words(16)), builder.and_(pairs, words(-(1 << 16)))
    return builder.bitcast(_pick(builder, low, high, range(LANES)), _PANEL)


def _store(builder: ir.IRBuilder, value: ir.Value, address: ir.Value, offset: int) -> None:
    builder.store(value, _at(builder, address, offset, _PANEL), align=4)


def _prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    target = _at(builder, address, 0, ir.IntType(8))
    read, level_two, data = _I32(0), _I32(2), _I32(1)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), target, read, level_two, data)


def _emit_matmul(
    builder: ir.IRBuilder, kind: int, add: bool, rows: int, panels: int, args: Sequence[ir.Value]
) -> None:
    depth, c, c_stride, a, a_stride, b, b_stride, ahead, ahead_step, *streams = args
    row_bytes = LANES * ITEM_BYTES[kind]

    def nth(base: ir.Value, stride: ir.Value, index: int) -> ir.Value:
        return builder.add(base, builder.mul(stride, _I64(index)))

    cells = [(r, p) for r in range(rows) for p in range(panels)]
    sums = {cell: cgutils.alloca_once(builder, _PANEL) for cell in cells}
    for r, p in cells:
        start = _load(builder, nth(c, c_stride, r), 4 * LANES * p) if add else _PANEL(0.0)
        builder.store(start, sums[r, p])

    def step(k: ir.Value, offset: int) -> None:
        a_k, b_k = nth(a, k, 4), nth(b, k, row_bytes)
        right = [
            _load(builder, nth(b_k, b_stride, p), offset * row_bytes, kind) for p in range(panels)
        ]
        for r in range(rows):
            left = builder.load(_at(builder, nth(a_k, a_stride, r), 4 * offset, _F32))
            for p in range(panels):
                total = _fma(builder, _splat(builder, left), right[p], builder.load(sums[r, p]))
                builder.store(total, sums[r, p])

    unroll = max(4, STREAMS * LINE_BYTES // (panels * row_bytes))
    lines = unroll * panels * row_bytes // LINE_BYTES
    rounds = builder.udiv(depth, _I64(unroll))
    with cgutils.for_range(builder, rounds) as loop:
        first = nth(ahead, builder.mul(loop.index, ahead_step), lines // STREAMS)
        for offset in range(unroll):
            for line in range(offset * lines // unroll, (offset + 1) * lines // unroll):
                into = nth(first, ahead_step, line // STREAMS)
                _prefetch(builder, builder.add(streams[line % STREAMS], into))
            step(builder.mul(loop.index, _I64(unroll)), offset)
    with cgutils.for_range(builder, depth, start=builder.mul(rounds, _I64(unroll))) as loop:
        step(loop.index, 0)
    for r, p in cells:
        _store(builder, builder.load(sums[r, p]), nth(c, c_stride, r), 4 * LANES * p)


@intrinsic(prefer_literal=True)
def matmul(context: Any, kind: Any, add: Any, sizes: Any, operands: Any, fetch: Any) -> Any:
    """`C = A @ B`, or `C += A @ B` with `add`, with all of C held in registers.

    `sizes` is `(rows, panels, depth)`, with `panels` 1 or 2 and `rows * panels <= MAX_ROWS`.
    `operands` is `(c, c_stride, a, a_stride, b, b_stride)`, in bytes. A is `[rows, depth]` and C is
    `[rows, panels * LANES]`, both float32. B is `panels` arrays `[depth, LANES]` of the constant
    type `kind`. `fetch` is `(streams, ahead, step)`: for each cache line of B it prefetches from
    the next of `STREAMS` addresses, `ahead` bytes in, and moves `step` bytes on in that stream.
    """
    if not (isinstance(kind, types.Literal) and isinstance(add, types.Literal)):
        return None

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        done = builder.append_basic_block()
        rows, panels, depth = cgutils.unpack_tuple(builder, args[2])
        streams, ahead, step = cgutils.unpack_tuple(builder, args[4])
        values = [depth, *cgutils.unpack_tuple(builder, args[3]), ahead, step]
        values += cgutils.unpack_tuple(builder, streams)
        switch = builder.switch(builder.add(builder.mul(rows, _I64(2)), panels), done)
        for num_panels in (1, 2):
            for num_rows in range(1, MAX_ROWS // num_panels + 1):
                case = builder.append_basic_block()
                switch.add_case(2 * num_rows + num_panels, case)
                builder.position_at_end(case)
                _emit_matmul(
                    builder, kind.literal_value, add.literal_value, num_rows, num_panels, values
                )
                builder.branch(done)
        builder.position_at_end(done)

    integers = functools.partial(types.UniTuple, types.int64)
    fetch = types.Tuple([integers(STREAMS), types.int64, types.int64])
    return types.void(kind, add, integers(3), integers(6), fetch), emit


@intrinsic
def tile_max(context: Any, scores: Any) -> Any:
    """The largest of the `TILE` float32 scores at an address."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        a, b = _load(builder, args[0], 0), _load(builder, args[0], 4 * LANES)
        while True:
            top = builder.select(builder.fcmp_ordered(">", a, b), a, b)
            width = top.type.count
            if width == 1:
                return builder.extract_element(top, _I32(0))
            a = _pick(builder, top, top, range(width // 2))
            b = _pick(builder, top, top, range(width // 2, width))

    return types.float32(types.int64), emit


def _exp2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """2 ** x for x <= 0, to 2e-7. Zero below -100, which keeps denormals out of later products."""
    words = ir.VectorType(_I32, LANES)
    rounder = _PANEL(1.5 * 2**23)  # adding it leaves the nearest integer in the lowest bits
    rounded = builder.fadd(x, rounder)
    fraction = builder.fsub(x, builder.fsub(rounded, rounder))
    power = _PANEL(float(_EXP2.coef[-1]))
    for coefficient in _EXP2.coef[-2::-1]:
        power = _fma(builder, power, fraction, _PANEL(float(coefficient)))
    exponent = builder.shl(builder.bitcast(rounded, words), words(23))
    result = builder.bitcast(builder.add(builder.bitcast(power, words), exponent), _PANEL)
    return builder.select(builder.fcmp_ordered("<", x, _PANEL(-100.0)), _PANEL(0.0), result)


@intrinsic
def tile_exp2(context: Any, scores: Any, top: Any, sums: Any) -> Any:
    """Replace `TILE` scores with `2 ** (score - top)`, and add them to `LANES` running sums."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        total = _load(builder, args[2], 0)
        for offset in (0, 4 * LANES):
            shifted = builder.fsub(_load(builder, args[0], offset), _splat(builder, args[1]))
            weights = _exp2(builder, shifted)
            _store(builder, weights, args[0], offset)
            total = builder.fadd(total, weights)
        _store(builder, total, args[2], 0)

    return types.void(types.int64, types.float32, types.int64), emit


@intrinsic
def fetch_add(context: Any, address: Any) -> Any:
    """Atomically count one more in the int64 at an address, and return the count before."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.atomic_rmw("add", _at(builder, args[0], 0, _I64), _I64(1), "acq_rel")

    return types.int64(types.int64), emit


def cast_to(pointer_type: Any) -> Callable[[int], Any]:
    """An intrinsic that turns an address into a typed pointer, or into a record."""

    @intrinsic
    def pointer(context: Any, address: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return pointer_type(types.int64), emit

    return pointer


floats = cast_to(types.CPointer(types.float32))
octets = cast_to(types.CPointer(types.int8))
shorts = cast_to(types.CPointer(types.int16))
ints = cast_to(types.CPointer(types.int32))
longs = cast_to(types.CPointer(types.int64))
