"""The cost of building layouts, on the host and inside a jitted call."""
