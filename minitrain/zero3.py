"""`[mpirun -n N] python -m minitrain.zero3`. The technique itself is in parallel/zero3.py."""

from minitrain.cli.train import main

if __name__ == "__main__":
    raise SystemExit(main("zero3"))
