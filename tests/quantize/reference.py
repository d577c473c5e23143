"""MX4 written from its definition, in Python's floats."""

import math

MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def reference(row, size, rounding):
    """The bytes of a row and what they restore as, in Python's floats."""
    packed, restored = [], []
    for first in range(0, len(row), size):
        group = [float(x) for x in row[first : first + size]]
        if not all(map(math.isfinite, group)):
            packed, restored = packed + [0] * (size // 2) + [255], restored + [math.nan] * len(group)
            continue
        fraction, power = math.frexp(max(map(abs, group)) or 2**-126)
        limit = {"floor": 2, "ceil": 1, "nearest": math.sqrt(2), "even": 1.75}[rounding]
        exponent = min(max(power - 3 + (2 * fraction > limit), -127), 125)
        sizes = [min(range(7, -1, -1), key=lambda n: abs(MAGNITUDES[n] - abs(x) / 2**exponent)) for x in group]
        codes = [n + 8 * (math.copysign(1, x) < 0) for n, x in zip(sizes, group, strict=True)] + [0] * (
            size - len(group)
        )
        packed += [low + 16 * high for low, high in zip(codes[::2], codes[1::2], strict=True)] + [exponent + 127]
        restored += [math.copysign(MAGNITUDES[n], x) * 2**exponent + 0.0 for n, x in zip(sizes, group, strict=True)]
    return packed, restored
