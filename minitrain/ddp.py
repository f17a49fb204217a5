"""`[mpirun -n N] python -m minitrain.ddp`. The technique itself is in parallel/ddp.py."""

from minitrain.cli.train import main

if __name__ == "__main__":
    raise SystemExit(main("ddp"))
