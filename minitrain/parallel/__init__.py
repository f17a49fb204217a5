"""Data parallelism and ZeRO. Read unit.py, then ddp.py, zero1.py, zero2.py and zero3.py in that order."""
