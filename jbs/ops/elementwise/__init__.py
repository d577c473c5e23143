"""Elementwise arithmetic and block norms. They need no kernel."""
