"""MX4 quantisation: four bits for each value, and a shared exponent for each group. The byte format is FBGEMM's."""

from jbs.ops.quantize.api import MX4, dequantize, quantize

__all__ = ["MX4", "dequantize", "quantize"]
