"""Time PyTorch over gloo, on a batch that is already in memory: WORKLOAD MODE"""

import math
import os
import sys
import tempfile
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn import functional

from benchmarks.timing import GPTS, RANKS, WORKLOADS
from benchmarks.turns import Clock

Step = Callable[[], None]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.extra = (outputs - inputs) // 2
        self.branch = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, 2 if self.extra else 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        around = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.extra, self.extra)) if self.extra else x
        return functional.relu(self.branch(x) + around)


def make_model(recipe: str, shape: tuple[int, ...], hidden: tuple[int, ...] | None) -> nn.Sequential:
    if hidden:
        layers = [
            m for a, b in pairwise([math.prod(shape), *hidden, 10]) for m in (nn.Linear(a, b), nn.ReLU())
        ]
        return nn.Sequential(nn.Flatten(), *layers[:-1])
    if recipe == "xla-convnet":
        pairs = [(1, 10), (10, 20)]
        body = [
            m for a, b in pairs for m in (nn.Conv2d(a, b, 5), nn.MaxPool2d(2), nn.ReLU(), nn.BatchNorm2d(b))
        ]
        return nn.Sequential(*body, nn.Flatten(), nn.Linear(320, 50), nn.ReLU(), nn.Linear(50, 10))
    if recipe == "flax-cnn":
        pairs = [(1, 32), (32, 64)]
        body = [m for a, b in pairs for m in (nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2))]
        return nn.Sequential(*body, nn.Flatten(), nn.Linear(3136, 256), nn.ReLU(), nn.Linear(256, 10))
    stem = [nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    blocks = [Block(a, b) for a, b in pairwise([16] * 4 + [32] * 3 + [64] * 3)]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def make_step(workload: str, mode: str) -> Step:
    recipe, shape, batch_size, hidden, _ = WORKLOADS[workload]
    model: Any = make_model(recipe, shape, hidden)
    x = torch.rand(batch_size // RANKS, shape[2], *shape[:2])
    labels = torch.randint(10, (len(x),))
    if mode == "FSDP2":  # It refuses channels-last parameters.
        mesh = init_device_mesh("cpu", (RANKS,))
        for layer in model:
            if isinstance(layer, nn.Linear | nn.Conv2d | Block):
                fully_shard(layer, mesh=mesh)
        fully_shard(model, mesh=mesh)
    else:
        x = x.to(memory_format=torch.channels_last)
        model = model.to(memory_format=torch.channels_last)
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    kind = {"xla-convnet": torch.optim.SGD, "flax-cnn": torch.optim.AdamW}.get(recipe, torch.optim.Adam)
    options: dict[str, Any] = {"lr": 1e-3, "fused": True}
    if kind is torch.optim.SGD:  # FSDP2 has no fused SGD.
        options |= {"momentum": 0.5, "fused": mode != "FSDP2"}
    if mode == "ZeRO":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), kind, **options)
    else:
        optimizer = kind(model.parameters(), **options)

    def step() -> None:
        optimizer.zero_grad()
        functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return step


def time_on_ranks(make: Callable[[str, str], Step], workload: str, mode: str) -> None:
    def on_rank(rank: int, rendezvous: str) -> None:
        torch.set_num_threads(1)
        dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=RANKS)
        clock = Clock((WORKLOADS | GPTS)[workload][4], rank, RANKS, f"torch {torch.__version__}")
        clock.run(make(workload, mode))
        dist.destroy_process_group()

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(on_rank, (f"{folder}/store",), RANKS, start_method="fork")


if __name__ == "__main__":
    time_on_ranks(make_step, *sys.argv[1:])
