"""The arguments that all attention kernels share: `Inputs` at run time, and a `Call` at compile time.

A batch-head index picks one batch entry and one query head. Each array has a `BatchMap`, which turns that index into
the index of one of the array's matrices, and so handles broadcasting and GQA. An absent array is `()` in `Inputs`, and
its map is None in the `Call`. jax-triton passes only plain tuples, so each kernel rebuilds the named tuples.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

from jbs_kernels.common.generated import device_function
from jbs_kernels.common.specs import BatchMap, Matrix, Rows, RowTree


class TermInputs(NamedTuple):
    """The arrays of one term of the mask: see `jbs.masks.rule.Term`. Rows are queries and columns are keys."""

    bounds: Any  # int32 [4]: the least and the greatest `column - row`, then the ends of the rows and of the columns
    flags: Any  # (row flags, column flags)
    ids: Any  # (row ids, column ids) for each set of segment ids
    layouts: Any  # the block CSR (starts, columns) of each layout
    bitmaps: Any  # (slots, words) for each bitmap
    functions: Any  # the arrays of each function
    excluded: Any  # a `TermInputs` for each term that must not hold


class PagedInputs(NamedTuple):
    """The further arrays of paged attention."""

    page_table: Any  # int32 [sequences, most pages]
    items: Any  # int32 [tile rows, fields]: see `work_items.WorkItem`
    counts: Any  # int32: the items in use, the tile rows that were split, and then the first item of each of those
    value_scale: Any


class Inputs(NamedTuple):
    """The arrays of a launch. Shapes are those of one matrix, and `jbs.ops.attention.problem` describes the rest."""

    q: Any  # like k, v and dout, either a pointer or a pair of a pointer and a TMA descriptor for each chunk
    k: Any
    v: Any
    dout: Any  # the output's cotangent
    statistics: Any  # float32 [T] each: lse, delta, residue and, with `Call.folds_scale`, the lse in base 2
    span_table: Any  # int32 [tile rows, 2, spans]: the ends and the shifts of `jbs.masks.plan.Plan`
    tile_list: Any  # int32: the tile at each position of a span, if the plan lists tiles
    row_order: Any  # int32 [tile rows]: their indices, longest first
    row_ranges: Any  # int32 [tile rows, 3]: see `jbs.masks.plan.row_ranges`
    terms: Any  # a `TermInputs` for each term of the mask
    score: Any  # the arrays of the score function
    dropout: Any
    sinks: Any
    overflow: Any  # a flag for each matrix of the result
    paged: Any  # a `PagedInputs`. The rows of k and v are then the slots of the pools.


@dataclasses.dataclass(frozen=True)
class TokenArray:
    """Describes q, k, v, the output or one of their gradients: an array of `[batch, length, heads, head_dim]`.

    A tensor's sides must be powers of two, so a tile of tokens is a tuple of chunks that lie side by side.
    """

    length: int
    heads: int
    head_dim: int
    widths: tuple[int, ...]  # of the chunks, which may reach past `head_dim`
    parts: int  # 2 if the second half of the chunks repeats the first, so that the halves can be summed apart
    batch_map: BatchMap
    head_map: BatchMap
    wide: bool  # whether offsets need 64 bits
    partial_tile: bool  # whether a tile can reach past the last token
    tf32: bool = False  # whether loads round it to TF32
    tma: int = 0  # the tokens in a tile of its TMA descriptor, if it has one
    in_pairs: bool = False  # whether its float8 entries are loaded two at a time

    @property
    def pairs(self) -> "TokenArray":
        """The array of those pairs."""
        return dataclasses.replace(self, head_dim=self.head_dim // 2, widths=tuple(x // 2 for x in self.widths))

    @property
    def starts(self) -> tuple[int, ...]:
        """The first column of each chunk."""
        return tuple(itertools.accumulate(self.widths[:-1], initial=0))

    @property
    def padded_dim(self) -> int:
        return sum(self.widths)


@dataclasses.dataclass(frozen=True)
class Side:
    """Describes an array with one value for each query, or for each key."""

    length: int
    partial_tile: bool


@dataclasses.dataclass(frozen=True)
class FunctionArray:
    """Describes an array that a function reads. One for rows, columns or distances is padded to cover whole tiles."""

    kind: str  # as `jbs.expressions.program.kind_of` gives it
    varies_in_group: bool  # whether the heads that `pack_gqa` packs have different values
    batch_map: BatchMap = ()
    length: int = 0
    origin: int = 0  # the entry for a distance of 0
    matrix: Matrix | None = None  # for the kind "entry"


@dataclasses.dataclass(frozen=True)
class Function:
    """A function of one score and its place, as `jbs.launch.emitter` writes it."""

    source: str
    arrays: tuple[FunctionArray, ...]

    @property
    def compiled(self) -> Any:
        return device_function(self.source)

    def __repr__(self) -> str:
        """Triton puts this into the names of device functions."""
        return f"Function({self.compiled.__name__}, {self.arrays})"


@dataclasses.dataclass(frozen=True)
class Gradient:
    """Describes where the gradient of a `FunctionArray` is summed, if that is not one sum for each token."""

    kind: str
    batch_map: BatchMap = ()
    length: int = 0
    origin: int = 0
    copies: int = 1


@dataclasses.dataclass(frozen=True)
class Term:
    """The compile-time description of a `TermInputs`."""

    bounded: tuple[bool, ...]  # which of the bounds apply
    bounds: BatchMap | None
    row_flags: BatchMap | None
    column_flags: BatchMap | None
    ids: tuple[tuple[BatchMap, BatchMap], ...]
    id_sides: tuple[Side, ...]  # of the rows and of the columns
    layouts: tuple[Matrix, ...]
    bitmaps: tuple[tuple[BatchMap, BatchMap, int], ...]  # the maps of the slots and words, and the number of slots
    functions: tuple[Function, ...]
    excluded: tuple["Term", ...]


@dataclasses.dataclass(frozen=True)
class PlanSpec:
    """Describes a term of bounds and ids to the kernels that plan it."""

    rows: int
    columns: int
    hashes: tuple[int, ...]  # the multiplier of each hash table
    bounded: tuple[bool, ...] = ()
    bounds: BatchMap = ()
    ids: tuple[tuple[BatchMap, BatchMap], ...] = ()

    @property
    def buckets(self) -> int:
        return self.columns | 1

    @property
    def table_size(self) -> int:
        """The entries in all the hash tables of one array of ids."""
        return len(self.hashes) * 3 * self.buckets


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How a program finds its tile row, and the tiles along it."""

    kv_major: bool  # whether a program owns keys and loops over queries, so that tiles of scores are [keys, queries]
    matrices: int  # of the result, counting the heads that `pack_gqa` packs as one
    tile_rows: int  # in each matrix
    num_summed: int  # the batch-heads that are summed into one matrix, such as a GQA group for dK and dV
    shares_plan: bool  # whether those batch-heads all have the same plan
    span_table: BatchMap
    num_spans: int
    masked_spans: int  # how many of the spans need masking; they come first
    tile_list: BatchMap | None
    tile_list_length: int
    longest_first: bool  # whether `Inputs.row_order` is present; it has the same map as the span table
    workers: int = 0  # the programs for each matrix, in the one kernel that divides the tile rows among them in advance

    @property
    def loop_heads(self) -> int:
        """The number of batch-heads that one pipelined loop serves."""
        return self.num_summed if self.shares_plan else 1


@dataclasses.dataclass(frozen=True)
class WorkSpec:
    """How one launch of paged attention cuts its sequences into work items."""

    sequences: int
    segments: int  # the sequences and any padding
    keys: int  # the most that a sequence can have
    terms: int  # of the mask
    fewest: int  # The launch serves the segments with at least this many tokens, and at most the next.
    most: int
    pack_gqa: int  # the rows of a token, one for each query head of a matrix
    block_m: int
    block_n: int
    tile_rows: int  # the most that there can be
    shares: int  # Splits aim at this many items of equal length.
    least_steps: int  # in such a share
    at_once: int  # the tile rows that a persistent kernel runs together, or 0

    @property
    def spans(self) -> int:
        return 3 * self.terms

    @property
    def rows(self) -> int:
        """The most rows of an item."""
        return min(self.most * self.pack_gqa, self.block_m)

    @property
    def width(self) -> int:
        """A power of two that covers the tokens of an item."""
        return 1 << (min(-(-(self.block_m - 1) // self.pack_gqa) + 1, self.most) - 1).bit_length()

    @property
    def most_splits(self) -> int:
        """Of one tile row."""
        return max(min((-(-self.keys // self.block_n) + self.least_steps // 2) // self.least_steps, self.shares), 1)

    @property
    def split_items(self) -> int:
        """The most items that are splits. Rounding gives a tile row up to 4/3 of a split for each share."""
        return 0 if self.most_splits == 1 else min(4 * self.shares // 3 + 2, self.most_splits * self.tile_rows)

    @property
    def most_items(self) -> int:
        return self.tile_rows + min(self.split_items, self.shares + 1)


@dataclasses.dataclass(frozen=True)
class Paging:
    """Describes a paged cache, and the work items of one launch."""

    num_pages: int
    page_size: int
    max_pages: int  # of a sequence
    float8: str | None  # the pools' dtype, if it is not that of q
    converts_float8: bool  # whether the GPU has an instruction for that
    value_scale: BatchMap | None
    work: WorkSpec
    packed_out: TokenArray | None  # on Hopper, the output as an array of the items' rows

    @property
    def page_bits(self) -> int:
        return self.page_size.bit_length() - 1


@dataclasses.dataclass(frozen=True)
class Call:
    """The compile-time description of a launch. Most fields describe the field of `Inputs` with the same name."""

    q: TokenArray
    k: TokenArray
    v: TokenArray
    dout: TokenArray | None  # None in the forward pass
    results: tuple[TokenArray, ...]  # the output, or the gradients of the resident tokens
    shares_latent: bool  # whether the values are the keys' first chunks
    group: int  # the query heads for each key head (GQA)
    num_batch_heads: int  # batch entries times query heads
    statistics: tuple[BatchMap, ...]
    schedule: Schedule
    terms: tuple[Term, ...]
    scale: float  # a positive constant. A score is this times the score function, or times `q . k` if there is none.
    folds_scale: bool  # whether the fast loop folds the scale into exp2
    score: Function | None  # In a backward pass it also gives derivatives: see `jbs.expressions.derivatives`.
    is_capped: bool  # whether `score` is within ±1, and the weights have the range for any score up to `scale`
    gradient_scale: float  # the constant factor in the derivative of a score with respect to `q . k`
    guards_derivative: (
        bool  # whether the rest of that derivative may be NaN at a hidden score, although q and k are finite
    )
    dropout: Function | None  # whether a weight is kept
    dropout_scale: float  # 1 / (1 - dropout rate)
    sinks: BatchMap | None
    may_overflow: bool
    precision: str
    staged: int | None  # the number of the score function's matrix that Hopper's producer warp loads, if there is one
    gradients: tuple[Gradient, ...] = ()
    paging: Paging | None = None

    @property
    def num_producers(self) -> int:
        """On Hopper, the warps that load the streamed tiles."""
        return 1 if self.paging is None or self.shares_latent else 2

    @property
    def needs_nan_retry(self) -> bool:
        """Whether a tile row that gives NaN is recomputed on the safe path. `main_loop` says why."""
        return self.folds_scale or self.schedule.masked_spans > 0 or self.score is not None

    @property
    def resident(self) -> tuple[TokenArray | None, TokenArray | None]:
        """The two arrays of which a program holds one tile for a whole tile row."""
        return (self.k, self.v) if self.schedule.kv_major else (self.q, self.dout)

    @property
    def streamed(self) -> tuple[TokenArray | None, TokenArray | None]:
        """The two arrays of which each step loads a new tile."""
        return (self.q, self.dout) if self.schedule.kv_major else (self.k, self.v)


@dataclasses.dataclass(frozen=True)
class GraphCall:
    """The compile-time description of a launch of graph attention. Fields that `Call` also has mean the same."""

    tree: RowTree
    tokens: tuple[Rows, ...]  # q, k, v and, in the backward pass, dout
    head_dims: tuple[int, ...]  # of each of those
    results: tuple[Rows, ...]  # the output, or the gradients of k and v
    scale: float
    score: Function | None
    hides: bool  # whether a score can be -inf, and must then keep NaN from crossing its edge
    gradient_scale: float
    dropout: Function | None
    dropout_scale: float
    statistics: tuple[Rows, ...] = ()
    dproducts: Rows | None = None  # as a matrix of one column
