"""Time a GPT's step on one long window: minitrain | torch. Under mpirun, the ranks are context-parallel."""

import sys

from benchmarks.timing import VOCABULARY
from benchmarks.turns import Clock

LAYERS, HEADS, WIDTH, CONTEXT = 4, 4, 128, 4096


def time_minitrain(context: int) -> None:
    import numpy as np

    from minitrain import Communicator, Settings, Trainer, models, nn

    world = Communicator()
    clock = Clock(1, world.rank, world.size)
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

    Clock(1, 0, 1).run(step)


if __name__ == "__main__":
    {"minitrain": time_minitrain, "torch": time_torch}[sys.argv[1]](CONTEXT)
