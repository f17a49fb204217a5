"""Time a GPT's step on one long window: beside PyTorch on one core, and on one and two context-parallel ranks."""

import argparse
import statistics
import sys

from tabulate import tabulate

from benchmarks.timing import VOCABULARY
from benchmarks.turns import Clock, take_turns

LAYERS, HEADS, WIDTH = 4, 4, 128


def time_minitrain(context: int) -> None:
    import numpy as np

    from minitrain import Communicator, Settings, Trainer, models, nn

    world = Communicator()
    clock = Clock(1, world.rank == 0, world.size)
    windows = np.random.default_rng(0).integers(0, VOCABULARY, (clock.ticks, context + 1))
    model = models.gpt(VOCABULARY, layers=LAYERS, heads=HEADS, width=WIDTH, context=context)
    settings = Settings(stage="ddp", optimizer="adamw", batch_size=1, cp_size=world.size)
    clock.run(
        Trainer(model, (windows[:, :-1], windows[:, 1:]), (), settings, loss=nn.token_cross_entropy).step
    )


def time_torch(context: int) -> None:
    import torch

    from benchmarks.time_torch_gpt import Block, Embeddings, loss_of

    torch.set_num_threads(1)
    first, head = Embeddings(WIDTH, context), torch.nn.Linear(WIDTH, VOCABULARY, bias=False)
    head.weight = first.tokens.weight
    blocks = [Block(WIDTH, HEADS, separate=False) for _ in range(LAYERS)]
    model = torch.nn.Sequential(first, *blocks, torch.nn.LayerNorm(WIDTH), head)
    optimizer, x = torch.optim.AdamW(model.parameters(), fused=True), torch.randint(VOCABULARY, (1, context))

    def step() -> None:
        optimizer.zero_grad()
        loss_of(model(x), x).backward()
        optimizer.step()

    Clock(1, True, 1).run(step)


def compare(context: int, rounds: int, framework_python: str) -> None:
    from minitrain.comm.supervision.spawn import find_mpirun

    this = ["-m", "benchmarks.long_context", "--context", str(context), "--program"]
    found = take_turns(
        {
            "PyTorch": [framework_python, *this, "torch"],
            "one rank": [sys.executable, *this, "minitrain"],
            "CP 2": [find_mpirun(), "-n", "2", sys.executable, *this, "minitrain"],
        },
        rounds,
    )
    rows = [
        [name, statistics.median(run["seconds"] for run in runs), runs[-1]["megabytes"]]
        for name, runs in found.items()
    ]
    print(
        tabulate(rows, ["", "seconds per step", "peak MB per process"], "github", floatfmt=("", ".2f", ".0f"))
    )

    def ratio(key: str, first: str, second: str) -> str:
        """Taken within each round, whose turns are seconds apart."""
        ratios = [a[key] / b[key] for a, b in zip(found[first], found[second], strict=True)]
        low, median, high = statistics.quantiles(ratios, method="inclusive")
        return f"{median:.2f}× (quartiles {low:.2f} to {high:.2f})"

    print(f"\ntime over PyTorch's:   {ratio('seconds', 'one rank', 'PyTorch')}, target at most 1.25")
    print(f"memory over PyTorch's: {ratio('megabytes', 'one rank', 'PyTorch')}, target at most 1.5")
    print(f"CP 2 over one rank:    {ratio('seconds', 'one rank', 'CP 2')}, target at least 1.6")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=7, help="at least 2")
    parser.add_argument("--framework-python", default=sys.executable, help="one that has torch")
    parser.add_argument("--program", choices=["minitrain", "torch"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.program:
        (time_torch if args.program == "torch" else time_minitrain)(args.context)
    else:
        compare(args.context, max(args.rounds, 2), args.framework_python)


if __name__ == "__main__":
    main()
