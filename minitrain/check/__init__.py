"""Find the first tensor in which two runs differ, and say what the difference looks like. See docs/check.md."""
