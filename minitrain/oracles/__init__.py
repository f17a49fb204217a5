"""Check the recipes against real frameworks. docs/exactness.md describes the method; start at check.py."""
