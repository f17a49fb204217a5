"""Draw backward passes as the assignment's simulator, `predict`, times them."""

import runpy
from pathlib import Path

from minitrain.course.lectures import panels, save

predict = runpy.run_path(str(Path(__file__).parents[1] / "timeline.py"))["predict"]
UNITS, COMPUTE = 6, 4
CASES = {
    "No overlap": (3, 0),
    "Overlap: the network keeps up": (3, 2),
    "Overlap: the network is 3 times slower": (9, 2),
}

figure, axes = panels(*CASES, stacked=True)
for one, (reduction, limit) in zip(axes, CASES.values(), strict=True):
    ends = [predict([COMPUTE] * count, [reduction] * count, limit) for count in range(1, UNITS + 1)]
    start = 0
    for unit, end in enumerate(ends):
        one.barh(
            ["network", "compute"],
            [reduction, COMPUTE],
            left=[end - reduction, start],
            color=f"C{unit}",
            edgecolor="white",
        )
        start = max(start + COMPUTE, ends[unit - limit] if unit >= limit else 0)
axes[-1].set_xlabel("ms; a colour is a unit")
lines = [
    f"  {reduction} ms per reduction   {predict([5] * 10, [reduction] * 10, 0):3.0f} ms without overlap, "
    f"{predict([5] * 10, [reduction] * 10, 2):.0f} ms with it"
    for reduction in (1, 4, 8)
]
ending = "\nFrom 1 to 4 ms the pass hardly changes. Beyond 5 ms the network sets the pace."
save(__file__, figure, "\n".join(["Simulated for 10 units of 5 ms each:\n", *lines, ending]))
