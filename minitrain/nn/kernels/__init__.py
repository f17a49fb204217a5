"""Tuned versions of a few computations. Each file says why the plain version is too slow."""
