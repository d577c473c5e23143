"""Cases for Hopper's kernels. `test_hopper.py` runs them, and `test_compile.py` checks that they take those kernels."""

import numpy as np

from tests.output_layer.checks import draw, normal, on_a_grid, positive


def plain(form, shape, dtype="bfloat16", ignored=0.25, arrays=(), **keywords):
    """`shape` is `(tokens, D, V)`, and `arrays` names the keywords to draw."""

    def arguments(rng):
        drawn = {name: normal(rng, shape[2]) if name == "bias" else positive(rng, shape[0]) for name in arrays}
        is_tied = keywords.get("transpose_weight", False)
        return form, draw(rng, shape[:1], *shape[1:], dtype, is_tied, ignored), keywords | drawn

    return arguments


def with_late_peaks(form, dtype):
    """Some rows have 21 classes far above all the others, and the first 300 classes are banned."""

    def arguments(rng):
        hidden, weight, labels = on_a_grid(rng, 600, 2048, dtype, features=512)
        hidden[:, 0], weight[0, 1047::50] = rng.choice([0, 0, 15, 120, 400], 600), 1
        weight[0] -= weight.dtype.type(0.5)
        bias = np.where(np.arange(2048) < 300, -np.inf, 0).astype(np.float32)
        return form, (hidden, weight, np.where(labels < 300, labels + 300, labels)), {"bias": bias}

    return arguments


# Each takes a NumPy generator, and gives the form, the three positional arguments and the keywords.
CASES = {
    "loss": plain("loss", (1024, 512, 2048), ignored=0),
    "tied loss with every option, partial tiles": plain(
        "loss",
        (777, 456, 2003),
        "float16",
        arrays=("bias", "weights"),
        transpose_weight=True,
        softcap=4.0,
        label_smoothing=0.1,
        z_loss=0.01,
    ),
    "tied log-probabilities, split along the vocabulary": plain(
        "log-probabilities", (530, 256, 9000), transpose_weight=True
    ),
    "entropy with every option, partial tiles": plain(
        "entropy", (777, 456, 2008), arrays=("bias", "temperature"), softcap=4.0
    ),
    "entropy in float16, with few labels": plain("entropy", (1024, 512, 2048), "float16", 0.97, ["temperature"]),
    "loss with late peaks": with_late_peaks("loss", "bfloat16"),
    "entropy with late peaks": with_late_peaks("entropy", "float16"),
}

# The rows, D and V of a problem that fills a whole H100 and takes two chunks, of rows or of the vocabulary.
REAL_SIZE = (8500,), 1024, 40_001
