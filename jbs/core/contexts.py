"""The settings that are part of `jit`'s cache key.

Making one changes every key, so that each jitted function in the process compiles again. All are therefore made here,
when jbs is imported, and none at a first launch.
"""

import jax

backend = jax.make_user_context(None)  # see `use_backend`
device = jax.make_user_context(None)  # see `device.assume`
report = jax.make_user_context(None)  # see `inspection`
relay = jax.make_user_context(None)  # see `callbacks`
