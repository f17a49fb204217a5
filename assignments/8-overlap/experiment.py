"""Draw a round's timeline with overlap and without: mpirun -n 2 python experiment.py --stage zero2"""

import argparse
import time

import numpy as np
from timeline import exposed, predict

from minitrain import nn
from minitrain.comm import Communicator
from minitrain.engine.grouping import make_units
from minitrain.machine import prepare_process
from minitrain.parallel.overlap import OverlappedModel
from minitrain.parallel.sharded_model import STAGES, ShardedModel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--stage", choices=STAGES, default="zero2")
parser.add_argument("--width", type=int, default=512)
parser.add_argument("--rows", type=int, default=1024, help="examples on each rank")
parser.add_argument("--layers-per-unit", type=int, default=1, help="of 8 layers in all")
parser.add_argument("--latency", type=float, default=2, help="ms for each collective")
parser.add_argument("--bandwidth", type=float, default=100, help="MB/s")
flags = parser.parse_args()
COLUMNS = 100


class SlowNetwork:
    """Ranks on one machine only copy memory. This adds the wait that a network would, and uses no core for it."""

    def __init__(self, comm):
        self.comm, self.rank = comm, comm.rank

    def __getattr__(self, name):
        def collective(*arguments, **options):
            with self.comm.meter.span(name, "network"):
                before = self.comm.bytes_sent
                result = getattr(self.comm, name)(*arguments, **options)
                time.sleep(flags.latency / 1e3 + (self.comm.bytes_sent - before) / flags.bandwidth / 1e6)
            return result

        return collective


def record(comm, kind):
    """The second of two rounds: its spans as (category, name, start, end) in ms, its peak, and its gradients."""
    layers = nn.Sequential(*(nn.Linear(flags.width, flags.width) for _ in range(8)))
    bucket_size, dtype = flags.layers_per_unit * 4 * (flags.width + 1) * flags.width, np.dtype(np.float32)
    units = make_units(
        layers, ranks=comm.size, dtype=dtype, bucket_size=bucket_size, recompute=False, meter=comm.meter
    )
    model, rng = kind(units, flags.stage, SlowNetwork(comm)), np.random.default_rng(0)
    for stage in model.units:
        stage.parameters[...] = rng.normal(0, flags.width**-0.5, stage.unit.layout.size)[stage.owned]
    model.after_update()
    x = np.random.default_rng([1, comm.rank]).standard_normal((flags.rows, flags.width), dtype)
    for _ in range(2):
        model.zero_gradients()
        comm.barrier()
        comm.meter.reset_peak()
        comm.meter.start_recording()
        model.backward(*model.forward(x, nn.Context()), last=True)
        events = [event for event in comm.meter.stop_recording() if "dur" in event]
    spans = [(e["cat"], e["name"], e["ts"] / 1e3, (e["ts"] + e["dur"]) / 1e3) for e in events]
    return spans, comm.meter.peak_transient, b"".join(stage.gradients.tobytes() for stage in model.units)


def times(spans, *categories):
    return [(start, end) for category, _, start, end in spans if category in categories]


def draw(title, spans, peak, longest):
    """Neighbouring spans alternate between small letters and capitals."""
    hidden_behind, network = times(spans, "forward", "backward"), times(spans, "network")
    total = max(span[3] for span in spans)
    print(
        f"\n{title}: {total:.0f} ms, exposed {exposed(network, hidden_behind):.0f} ms, transient {peak / 1e6:.1f} MB"
    )
    for lane, categories in {"compute": ("forward", "backward"), "network": ("network",)}.items():
        row = [" "] * (COLUMNS + 1)
        for number, (category, name, start, end) in enumerate(s for s in spans if s[0] in categories):
            letter = category[0] if lane == "compute" else "g" if name == "all_gather" else "r"
            for column in range(round(start / longest * COLUMNS), round(end / longest * COLUMNS)):
                row[column] = letter.upper() if number % 2 else letter
        print(f"  {lane} |{''.join(row)}|")


prepare_process()
comm = Communicator()
(plain, plain_peak, want), (overlapped, peak, got) = (
    record(comm, k) for k in (ShardedModel, OverlappedModel)
)
is_same = all(comm.all_gather_objects(got == want))
if comm.rank == 0:
    print("Rank 0.  f forward, b backward, g gather, r reduction")
    longest = max(span[3] for span in plain + overlapped)
    draw("without overlap", plain, plain_peak, longest)
    draw("with overlap", overlapped, peak, longest)
    if flags.stage != "zero3":  # Whose gathers `predict` does not know.
        durations = ([end - start for start, end in times(plain, kind)] for kind in ("backward", "network"))
        took = times(overlapped, "network")[-1][1] - times(overlapped, "backward")[0][0]
        print(f"\nBackward with overlap: predicted {predict(*durations, 2):.0f} ms, measured {took:.0f} ms")
    print("The gradients have the same bits." if is_same else "THE GRADIENTS DIFFER.")
