"""`[mpirun -n N] python -m minitrain.zero1`. The technique itself is in parallel/zero1.py."""

from minitrain.cli.train import main

if __name__ == "__main__":
    raise SystemExit(main("zero1"))
