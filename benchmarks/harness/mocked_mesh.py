"""A mesh of H100s that exists only for XLA's compiler. It needs JAX's CUDA plugin, and no GPU."""

import functools

import jax
import numpy as np
from jax.experimental import topologies

_H100 = """
platform_name: "CUDA"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 2
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  device_memory_size: 80000000000  memory_bandwidth: 3000000000000  l2_cache_size: 50000000
}
"""


@functools.cache
def mesh_of(count: int) -> jax.sharding.Mesh:
    """Its one axis is Auto, and is called "x"."""
    topology = topologies.get_topology_desc("H100", "cuda", target_config=_H100, topology=f"1x1x{count}")
    return jax.sharding.Mesh(np.array(topology.devices), ("x",))
