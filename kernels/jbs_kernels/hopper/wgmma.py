"""Register and shared-memory layouts for wgmma, conversions between accumulators and operands, and TMA stores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

# The M of a wgmma instruction, and so the number of rows in one warpgroup's tile.
WGMMA_M = gl.constexpr(64)


@gluon.constexpr_function
def accumulator_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns: int) -> gl.DotOperandLayout:
    """The register layout of the A operand of a wgmma whose accumulator has that many columns."""
    return gl.DotOperandLayout(0, accumulator_layout(columns), 2)


@gluon.constexpr_function
def register_order(columns: int) -> gl.SharedLinearLayout:
    """Shared memory that holds an accumulator as it lies in registers: 16 bytes for each thread in turn."""
    threads = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0], [16, 0], [32, 0]]
    return gl.SharedLinearLayout(
        [[0, 1], [8, 0], *threads, *([0, 1 << bit] for bit in range(3, columns.bit_length() - 1))]
    )


@gluon.jit
def new_accumulator(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([WGMMA_M, COLUMNS], gl.float32, accumulator_layout(COLUMNS))


@gluon.jit
def new_tiles(COUNT: gl.constexpr, descriptor: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    """Allocates shared memory for `COUNT` of a descriptor's boxes, without their leading axes of size 1."""
    RANK: gl.constexpr = len(descriptor.block_shape)
    SHAPE: gl.constexpr = [COUNT, descriptor.block_shape[RANK - 2], descriptor.block_shape[RANK - 1]]
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(
        descriptor.layout.swizzle_byte_width, descriptor.dtype.primitive_bitwidth
    )
    return gl.allocate_shared_memory(descriptor.dtype, SHAPE, LAYOUT)


@gluon.jit
def tma_store(
    descriptor: tma.tensor_descriptor, coords: gl.tuple, tile: gl.shared_memory_descriptor, values: gl.tensor
) -> None:
    """Writes `values` to the shared-memory `tile` and starts its TMA store. `tile` is in use until `tma.store_wait`."""
    tile.store(values.to(descriptor.dtype))
    fence_async_shared()
    tma.async_store(descriptor, coords, tile)


@gluon.jit
def as_operand(values: gl.tensor, b: gl.shared_memory_descriptor) -> gl.tensor:
    """Rounds `values` and makes them the A operand for a tile like `b`. No data moves between threads."""
    return gl.convert_layout(values.to(b.dtype), operand_layout(b.shape[1]), assert_trivial=True)


@gluon.jit
def pack_operand(operand: gl.tensor) -> gl.tensor:
    """Packs a 16-bit operand into 32-bit words, so that a loop can carry it.

    Otherwise the compiler carries the two halves of each word in separate registers and repacks them in every
    iteration.
    """
    low, high = operand.to(gl.uint16, bitcast=True).reshape(WGMMA_M, operand.shape[1] // 2, 2).split()
    return gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], gl.uint32, is_pure=True, pack=1)


@gluon.jit
def pack_accumulator(acc: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Rounds an accumulator to a 16-bit type and packs adjacent columns into 32-bit words."""
    low, high = acc.reshape(WGMMA_M, acc.shape[1] // 2, 2).split()
    PTX: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(PTX, "=r,f,f", [low, high], gl.uint32, is_pure=True, pack=1)


@gluon.jit
def unpack(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Splits packed 32-bit words into twice as many columns of a 16-bit `DTYPE`."""
    halves = gl.join(words.to(gl.uint16), (words >> 16).to(gl.uint16)).reshape(WGMMA_M, 2 * words.shape[1])
    return halves.to(DTYPE, bitcast=True)


@gluon.jit
def per_row_like(values: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """Converts a vector with a value for each row to the layout of the rows of `acc`."""
    return gl.convert_layout(values, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)


@gluon.constexpr_function
def _rescale_ptx(n: int) -> tuple[str, str]:
    """The PTX and the constraints that multiply a thread's `n` accumulator registers by `n` factors.

    A thread holds parts of two rows, whose factors are the first and the third. Only those two are compared with 1.
    """
    test = f"setp.neu.f32 p, ${2 * n}, 1.0; setp.neu.or.f32 p, ${2 * n + 2}, 1.0, p; vote.sync.any.pred p, p, -1;"
    multiplies = " ".join(f"mul.f32 ${i}, ${i}, ${2 * n + i};" for i in range(n))
    constraints = ["=f"] * n + list(map(str, range(n))) + ["f"] * n
    return f"{{ .reg .pred p; {test} @!p bra.uni done; {multiplies} done: }}", ",".join(constraints)


@gluon.jit
def rescale_rows(acc: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """Multiplies each row of `acc` by its factor, as online softmax does when the row maximum changes.

    A warp whose factors are all 1 skips the multiplications. Gluon cannot express that branch, so it is inline PTX.
    """
    N: gl.constexpr = acc.shape[1] // 2
    PTX: gl.constexpr = _rescale_ptx(N)
    return gl.inline_asm_elementwise(PTX[0], PTX[1], [acc, per_row_like(factors, acc)[:, None]], gl.float32, False, N)


@gluon.constexpr_function
def _reaches_ptx(n: int) -> tuple[str, str]:
    """The PTX and the constraints that vote on whether any of a thread's `n` registers reaches its row's limit."""
    steps = []
    for row in (0, 2):
        values = [f"${n + i}" for i in range(n) if i & 2 == row]
        for chain, (first, *rest) in zip("ab", (values[::2], values[1::2]), strict=True):
            steps += [f"mov.b32 {chain}, {first};", *(f"max.s32 {chain}, {chain}, {value};" for value in rest)]
        steps += ["max.s32 a, a, b;", f"setp.ge.or.s32 vote, a, ${2 * n + row}, vote;"]
    declarations = ".reg .pred vote; .reg .s32 a, b; mov.pred vote, 0;"
    return f"{{ {declarations} {' '.join(steps)} vote.sync.any.pred vote, vote, -1;", ",".join(
        ["=r"] * n + ["r"] * 2 * n
    )


@gluon.jit
def may_reach(acc: gl.tensor, limits: gl.tensor) -> gl.tensor:
    """Whether any of this warp's rows of `acc` has a value at or above its limit, or has a limit that is not positive.

    Floats compare with a positive limit as their bits do, and one instruction takes the maximum of three integers.

    Gluon gets a scalar from a tensor only by reducing over all warps. So one piece of PTX opens a scope and votes, and
    the next reads the vote and closes the scope. Code that branches on the result must not synchronise the warps.
    """
    N: gl.constexpr = acc.shape[1] // 2
    PTX: gl.constexpr = _reaches_ptx(N)
    bits = gl.where(limits > 0.0, limits.to(gl.int32, bitcast=True), -(2**31))
    operands = [acc.to(gl.int32, bitcast=True), per_row_like(bits, acc)[:, None]]
    gl.inline_asm_elementwise(PTX[0], PTX[1], operands, gl.int32, False, N)
    return gl.inline_asm_elementwise("selp.b32 $0, 1, 0, vote; }", "=r", [], gl.int32, False, 1) != 0
