"""Measurements that docs/performance.md and docs/recipes.md report. None of them is a test."""
