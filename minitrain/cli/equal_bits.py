"""The doctor's trial of `--exact` on this machine's BLAS. It runs on three ranks."""

import numpy as np

from minitrain import nn, optim
from minitrain.cli.common.ranks import run_on_ranks
from minitrain.comm import Communicator
from minitrain.engine.engine import Engine
from minitrain.parallel.sharded_model import STAGES

_MICRO_BATCHES, _EXAMPLES, _STEPS = 6, 17, 2


def _train(comm: Communicator, stage: str, precision: str) -> str:
    # Odd sizes put the weights at other alignments at each ZeRO stage, where a BLAS may choose other kernels.
    model = nn.Sequential(
        nn.Conv2d(3, 7, 3), nn.ReLU(), nn.Flatten(), nn.Linear(7 * 7 * 7, 129), nn.ReLU(), nn.Linear(129, 11)
    )
    engine = Engine(
        model, optim.SGD(), stage=stage, precision=precision, comm=comm, exact=True, bucket_size=0
    )
    rng = np.random.default_rng(0)
    images = rng.normal(size=(_MICRO_BATCHES, _EXAMPLES, 9, 9, 3))
    labels = rng.integers(11, size=(_MICRO_BATCHES, _EXAMPLES))
    for _ in range(_STEPS):
        for index in range(comm.rank, _MICRO_BATCHES, comm.size):
            logits, cache = engine.forward(images[index])
            engine.backward(nn.cross_entropy(logits, labels[index])[1] / labels.size, cache)
        engine.update(lr=0.5)
    return engine.weights_sha256()


def _compare(world: Communicator) -> int:
    part = world.split(min(world.rank, 1))  # Rank 0 alone, and the other two together.
    mine = {
        (precision, stage, comm.size): _train(comm, stage, precision)
        for precision in ("fp32", "fp64")
        for stage in STAGES
        for comm in (part, world)
    }
    by_rank = world.all_gather_objects(mine)
    differing = {
        f"{stage} on {ranks} in {precision}": None
        for hashes in by_rank
        for (precision, stage, ranks), sha256 in hashes.items()
        if sha256 != by_rank[0][precision, "ddp", 1]
    }
    if world.rank == 0:
        print("differing:", ", ".join(differing))
    return 0


if __name__ == "__main__":
    raise SystemExit(run_on_ranks(_compare))
