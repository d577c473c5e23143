"""Times jbs's conversions, in bfloat16."""

import jbs
from benchmarks.harness.patterns import BATCH, SIZE, on_pattern, random_mask
from benchmarks.harness.results import JBS, Record
from benchmarks.harness.with_jax import blocks_of, masked, normal, record


def conversions(block: int, density: float) -> None:
    mask, dense = random_mask(block, density), normal(0, (BATCH, SIZE, SIZE))
    layout = jbs.Layout.from_mask(mask, block)
    x = jbs.BlockSparse(blocks_of(dense, mask), layout)

    def label(name: str, other_bytes: int = x.blocks.nbytes) -> Record:
        return Record(on_pattern(name, block, density), JBS, amount=x.blocks.nbytes + other_bytes)

    record(label("to_sparse"), lambda array: jbs.to_sparse(array, layout), (dense,), x)
    record(label("to_dense", dense.nbytes), jbs.to_dense, (x,), masked(dense, mask))
    record(label("transpose"), jbs.transpose, (x,), blocks_of(dense.mT, mask.T))
