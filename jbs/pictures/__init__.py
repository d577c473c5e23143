"""Pictures of patterns: `figure` draws with Matplotlib, and `thumbnail` for Jupyter with no dependency."""
