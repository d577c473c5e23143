"""The logits that every library gets. No imports, so that each process can read this."""

ROWS = 8192
VOCABULARIES = (128_256, 50_257)
TEMPERATURE = 0.7
SPREAD = 3  # the standard deviation of the logits
CHECKED = 16  # the last rows, which are compared with float64

# Which of the log-probabilities (0) and the entropy (1) each function returns.
FUNCTIONS = {"entropy": (1,), "log-probabilities": (0,), "both": (0, 1)}
# How many times each must move the logits' bytes.
PASSES = {"forward": 1, "forward + backward": 3}

# Other work for both results: rows, vocabulary, indices a row, dtype.
OTHERS = (
    (8192, 128_256, 1, "float32"),
    (8192, 128_256, 64, "bfloat16"),
    (1024, 1_048_583, 1, "bfloat16"),
    (16, 33_554_467, 1, "bfloat16"),
    (1_048_576, 1000, 1, "bfloat16"),
    (4_194_304, 256, 1, "bfloat16"),
)


def name(function: str, step: str, rows: int, vocabulary: int, count: int = 1, dtype: str = "bfloat16") -> str:
    return f"{function}, {step}, {rows} x {vocabulary} {dtype}, {count}"
