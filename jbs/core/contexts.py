"""The context variables that are part of `jit`'s cache key.

Creating one changes every cache key, so that each jitted function in the process compiles again. They are therefore all
created here, when jbs is imported, and never at the first launch.
"""

import jax

backend = jax.make_user_context(None)  # see `use_backend`
device = jax.make_user_context(None)  # see `device.assume`
report = jax.make_user_context(None)  # see `inspection`
relay = jax.make_user_context(None)  # see `callbacks`
recorder = jax.make_user_context(None)  # keeps a program that was traced without a `Recorder` out of its block
