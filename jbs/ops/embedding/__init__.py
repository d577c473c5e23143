"""Table-batched embedding (TBE): pooled lookups, gradients and optimiser steps. The API is `jbs.embedding`."""
