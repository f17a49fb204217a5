"""Each stage's peak memory for GPT-2 124M, beside the formula. Exits with 1 unless ZeRO-3 halves DDP's.

Each is a whole run: loading the weights, one step on a window of 64 tokens a rank, a checkpoint and an evaluation.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

from minitrain.comm.supervision.spawn import run_ranks
from minitrain.meter.formulas import SHARDED, Workload, model_state_bytes
from minitrain.runs.folder import SUMMARY, read_json

FLAGS = "--recipe gpt --init-from hf:openai-community/gpt2 --context 64 --steps 1"


def measure(stage: str, ranks: int) -> dict[str, float]:
    """Bytes on the rank that has the most."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = ["--batch-size", ranks, "--test-samples", ranks]
        job = run_ranks(ranks, ["-m", f"minitrain.{stage}", *FLAGS.split(), *sizes, "--out", folder])
        if job.returncode:
            sys.exit(job.stderr)
        summary = read_json(Path(folder, SUMMARY))
    return {
        "formula": sum(model_state_bytes(stage, Workload(**summary["workload"])).values()),
        "model state": max(summary["model_state_bytes"]),
        "peak resident": max(summary["peak_rss_bytes"]),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    args = parser.parse_args()
    results = {}
    for stage in SHARDED:
        print(f"Running {stage} on {args.ranks} ranks...", file=sys.stderr, flush=True)
        results[stage] = measure(stage, args.ranks)
    rows = [
        {"MB per rank": stage} | {name: n / 1e6 for name, n in row.items()} for stage, row in results.items()
    ]
    print(tabulate(rows, "keys", floatfmt=",.0f"))
    share = results["zero3"]["peak resident"] / results["ddp"]["peak resident"]
    print("\nok    " if share < 0.5 else "\nMISSED", f"ZeRO-3's peak is under half of DDP's: {share:.0%}")
    return 0 if share < 0.5 else 1


if __name__ == "__main__":
    raise SystemExit(main())
