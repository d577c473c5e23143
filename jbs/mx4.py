"""MX4: four bits a value, and one exponent for each group of values. The bytes are those of FBGEMM."""

from jbs.ops.quantize.api import MX4, dequantize, quantize

__all__ = ["MX4", "dequantize", "quantize"]
