"""`make record-oracles [ARGS="jax-mlp-fp64 ..."]`: remake the recordings, and print the docs' table."""

import sys
import tempfile
from pathlib import Path

from minitrain.oracles import recordings
from minitrain.oracles.cases import CASES
from minitrain.oracles.check import OracleCheck
from tests.oracles.frameworks import python_for

COLUMNS = {
    "loss": ("loss",),
    "logits": ("logits", "evaluation"),
    "gradients": ("gradients",),
    "weights": ("weights",),
    "statistics": ("statistics",),
}


def worst(differences):
    return f"{max(d.error for d in differences):.0e}" if differences else ""


def main(names):
    known = {str(case): case for case in CASES}
    print(f"| case | {' | '.join(COLUMNS)} | loss, unjudged steps too | versions |")
    faults = 0
    for case in [known[name] for name in names] or CASES:
        with tempfile.TemporaryDirectory() as out:
            outcome = OracleCheck(case, python=python_for(case.framework)).run(Path(out))
        recordings.save(case, recordings.folded(outcome.theirs, outcome.inputs))
        judged = [d for d in outcome.differences if d.bound is not None]
        cells = [worst([d for d in judged if d.kind in kinds]) for kinds in COLUMNS.values()]
        drift = worst([d for d in outcome.differences if d.kind == "loss"])
        print(f"| {case} | {' | '.join(cells)} | {drift} | {outcome.versions} |", flush=True)
        if outcome.first_fault:
            faults += 1
            print(f"{case} disagrees: {outcome.first_fault}", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
