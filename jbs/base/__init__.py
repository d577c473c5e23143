"""Argument checks, shape aliases, sharding helpers and the version. Nothing here imports the rest of jbs."""
