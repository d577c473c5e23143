"""The layouts that a warpgroup's products need, and moves of their tiles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma

from jbs_kernels.hopper import ptx

# The rows of one warpgroup's product.
WGMMA_M = gl.constexpr(64)


@gluon.constexpr_function
def accumulator_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns: int) -> gl.DotOperandLayout:
    """For the left side of a product whose result has that many columns."""
    return gl.DotOperandLayout(0, accumulator_layout(columns), 2)


@gluon.jit
def new_accumulator(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([WGMMA_M, COLUMNS], gl.float32, accumulator_layout(COLUMNS))


@gluon.jit
def new_tiles(COUNT: gl.constexpr, descriptor: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    """Room for that many of a descriptor's tiles, without its leading axes of 1."""
    RANK: gl.constexpr = len(descriptor.block_shape)
    SHAPE: gl.constexpr = [COUNT, descriptor.block_shape[RANK - 2], descriptor.block_shape[RANK - 1]]
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(
        descriptor.layout.swizzle_byte_width, descriptor.dtype.primitive_bitwidth
    )
    return gl.allocate_shared_memory(descriptor.dtype, SHAPE, LAYOUT)


@gluon.jit
def tma_store(
    descriptor: tma.tensor_descriptor,
    corner: gl.tuple,
    tile: gl.shared_memory_descriptor,
    values: gl.tensor,
    EVICT_FIRST: gl.constexpr = False,
) -> None:
    """Starts a store by way of `tile`, which stays in use until `tma.store_wait`."""
    tile.store(values.to(descriptor.dtype))
    fence_async_shared()
    if EVICT_FIRST:
        ptx.request_rewrite("evict_first")
    tma.async_store(descriptor, corner, tile)


@gluon.jit
def issue_a_bt(own: gl.tensor, other: gl.shared_memory_descriptor) -> gl.tensor:
    """Starts `own @ other.T`."""
    return warpgroup_mma(own, other.permute((1, 0)), new_accumulator(other.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def as_operand(values: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    """`values`, rounded and ready to multiply a tile such as `right`. No register changes thread."""
    return gl.convert_layout(values.to(right.dtype), operand_layout(right.shape[1]), assert_trivial=True)


@gluon.jit
def pack_operand(operand: gl.tensor) -> gl.tensor:
    """An operand as 32-bit words. A loop would carry its halves apart, and shuffle them together in every step."""
    low, high = operand.to(gl.uint16, bitcast=True).reshape(WGMMA_M, operand.shape[1] // 2, 2).split()
    return gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], gl.uint32, is_pure=True, pack=1)


@gluon.jit
def pack_accumulator(sums: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Sums rounded to a 16-bit type, as 32-bit words."""
    low, high = sums.reshape(WGMMA_M, sums.shape[1] // 2, 2).split()
    PTX: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(PTX, "=r,f,f", [low, high], gl.uint32, is_pure=True, pack=1)


@gluon.jit
def unpack(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    halves = gl.join(words.to(gl.uint16), (words >> 16).to(gl.uint16)).reshape(WGMMA_M, 2 * words.shape[1])
    return halves.to(DTYPE, bitcast=True)


@gluon.jit
def unpack_operand(words: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    return as_operand(unpack(words, right.dtype), right)


@gluon.jit
def per_row_like(values: gl.tensor, sums: gl.tensor) -> gl.tensor:
    """A value for each row, in the layout of `sums`."""
    return gl.convert_layout(values, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)


@gluon.constexpr_function
def _rescaling(n: int) -> tuple[str, str]:
    """The text and the constraints of PTX for a thread's `n` sums. Its first and third factors are of its two rows."""
    test = f"setp.neu.f32 p, ${2 * n}, 1.0; setp.neu.or.f32 p, ${2 * n + 2}, 1.0, p; vote.sync.any.pred p, p, -1;"
    products = " ".join(f"mul.f32 ${i}, ${i}, ${2 * n + i};" for i in range(n))
    constraints = ["=f"] * n + list(map(str, range(n))) + ["f"] * n
    return f"{{ .reg .pred p; {test} @!p bra.uni done; {products} done: }}", ",".join(constraints)


@gluon.jit
def rescaled(sums: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """Each row times its factor. A warp whose factors are all 1 skips the work, a branch that Gluon cannot write."""
    N: gl.constexpr = sums.shape[1] // 2
    PTX: gl.constexpr = _rescaling(N)
    return gl.inline_asm_elementwise(PTX[0], PTX[1], [sums, per_row_like(factors, sums)[:, None]], gl.float32, False, N)
