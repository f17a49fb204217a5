"""`[mpirun -n N] python -m minitrain.zero2`. The technique itself is in parallel/zero2.py."""

from minitrain.cli.train import main

if __name__ == "__main__":
    raise SystemExit(main("zero2"))
