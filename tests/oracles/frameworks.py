"""Where the live checks find each framework."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python_for(framework):
    """The venv that `make oracles` made, or else this one. A framework missing from it is a failure."""
    own = ROOT / f".venv-{framework}" / "bin" / "python"
    return str(own) if own.exists() else sys.executable
