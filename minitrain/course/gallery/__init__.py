"""Bugs that real frameworks had, each planted in a copy of minitrain for a student to find."""
