"""Table-batched embeddings (TBE): pooled lookups, sparse gradients, fused optimisers, and tools for requests."""

from jbs.embedding.files import load_requests, save_requests
from jbs.embedding.generate import generate_requests
from jbs.embedding.gradient import SparseGrad, sparse_grad
from jbs.embedding.lookups import lookup
from jbs.embedding.optimizers import Optimizer, OptimizerState, rowwise_adagrad, sgd
from jbs.embedding.recorder import Recorder
from jbs.embedding.request import Request
from jbs.embedding.tables import Tables
from jbs.embedding.validation import validate

__all__ = [
    "Optimizer",
    "OptimizerState",
    "Recorder",
    "Request",
    "SparseGrad",
    "Tables",
    "generate_requests",
    "load_requests",
    "lookup",
    "rowwise_adagrad",
    "save_requests",
    "sgd",
    "sparse_grad",
    "validate",
]
