"""Tokamax's attention, with its default tiles and with the winners in its own autotuning cache for an H100."""

import functools
import importlib.metadata
from collections.abc import Callable, Sequence
from typing import Any

# Its public function takes no tiles.
from tokamax._src.ops.attention import base, pallas_mosaic_gpu, pallas_mosaic_gpu_vjp

from benchmarks.attention.workloads import PASSES, TOKAMAX, WINDOW
from benchmarks.harness import channel


def mask_of(kind: str, starts: Any = None) -> base.Mask:
    """`starts` holds the first token of each token's document."""
    mask = base.Mask(is_causal=kind != "full", k_start=starts if kind == "documents" else None)
    return mask & base.CausalMask(offset=0, window_size=WINDOW) if kind == "window" else mask


def forms(size: int) -> dict[str, tuple[Callable[..., Any], Sequence[str]]]:
    """For each form at that head size, its function and the passes in which it differs from the others."""
    channel.send("versions", versions={TOKAMAX: importlib.metadata.version("tokamax")})
    attention = pallas_mosaic_gpu.PallasMosaicGpuFlashAttention
    found = {"default": (attention(), PASSES)}
    if size in (128, 256):
        tile, stages, warpgroups = (128, 3, 2) if size == 128 else (64, 2, 1)
        forward = functools.partial(pallas_mosaic_gpu.ConfigSM90, block_q=64, block_kv=tile)
        backward = pallas_mosaic_gpu_vjp.Config(
            block_q_dkv=tile, block_kv_dkv=64, block_q_dq=tile, block_kv_dq=64, num_stages=2, compute_wgs=warpgroups
        )
        vjp = pallas_mosaic_gpu_vjp.PallasMosaicGpuFlashAttentionVjp(config=backward)
        found["tuned"] = attention(config=forward(num_stages=stages, persistent=False), vjp=vjp), PASSES
    if size == 128:
        found["tuned, persistent"] = attention(config=forward(num_stages=2, persistent=True)), PASSES[:1]
    return found
