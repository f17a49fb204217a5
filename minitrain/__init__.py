"""Distributed training from scratch, in NumPy and MPI. The public names are listed in docs/api.md."""

__version__ = "0.1.0"
