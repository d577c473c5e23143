"""Pictures of sparsity patterns: `figure` draws with Matplotlib, and `thumbnail` for Jupyter with no dependency."""
