"""Where a plan's time and memory go: python experiment.py built-in, or python experiment.py own"""

import argparse
import sys

from design import built_in_plan, own_plan
from problem import CLUSTER, simulated

from minitrain.errors import UsageError
from minitrain.plan.drawing import KEY, as_text

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("plan", choices=("built-in", "own"))
try:
    step = simulated(own_plan() if parser.parse_args().plan == "own" else built_in_plan())
    row, timeline = step.row(), step.timeline()
except (UsageError, NotImplementedError) as error:
    sys.exit(f"error: {error}")

print(f"{'step':16}{step.seconds:7.3f} s, with an MFU of {row['mfu']:.1%}")
times = {"compute": row["compute_seconds"], **row["seconds_by_group"], "bubble": row["bubble_seconds"]}
del times["experts"]  # The model has none.
for name, seconds in times.items():
    print(f"  {name:14}{seconds:7.3f}")
print(f"{'memory':16}{step.needed_bytes / 1e9:7.1f} GB of {CLUSTER.memory / 1e9:g}, on the fullest GPU")
for name, size in row["memory_bytes"].items():
    print(f"  {name:14}{size / 1e9:7.1f}")

lengths = {}
for each in (each for own in timeline.passes for each in own):
    lengths.setdefault(each.instruction.stage, {})[each.instruction.kind] = each.end - each.start
print("milliseconds per pass")
for stage in sorted({0, len(lengths) // 2, len(lengths) - 1}):
    print(
        f"  stage {stage:<8}", *(f"{kind} {1000 * seconds:.1f} " for kind, seconds in lengths[stage].items())
    )
print(f"\n{as_text(timeline)}\n{KEY}")
