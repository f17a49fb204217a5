"""What the scripts `lecture/draw.py` share. Each measures something, and saves a picture and an answer."""

import sys
from pathlib import Path
from typing import Any

from minitrain.errors import import_extra


def panels(*titles: str, stacked: bool = False) -> tuple[Any, Any]:
    """A figure, and one set of axes for each title. Stacked ones share their x axis."""
    shape = (len(titles), 1) if stacked else (1, len(titles))
    figure = import_extra("matplotlib.figure", "drawing a lecture's picture").Figure(
        figsize=(9, 1.5 * len(titles) + 0.6 if stacked else 3.4), layout="constrained"
    )
    axes = figure.subplots(*shape, sharex=stacked, squeeze=False).ravel()
    for one, title in zip(axes, titles, strict=True):
        one.set_title(title, loc="left", fontsize=10)
        one.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save(script: str, figure: Any, answer: str) -> None:
    """Write figure.png and answer.txt beside the script, or into the folder that its command line names."""
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(script).parent
    figure.savefig(folder / "figure.png", dpi=100, metadata={"Software": None})
    (folder / "answer.txt").write_text(answer.strip() + "\n", encoding="utf-8")
