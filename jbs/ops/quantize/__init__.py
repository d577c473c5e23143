"""MX4 quantisation, which users reach as `jbs.mx4`."""
