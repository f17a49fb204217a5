"""Time PyTorch on the GPT or the Llama, with fused attention and AdamW, over gloo: WORKLOAD MODE"""

import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

from benchmarks.time_torch import Step, time_on_ranks
from benchmarks.timing import FFN_WIDTH, GPT_BATCH, GPTS, KV_HEADS, PIPELINE_MICRO_BATCHES, RANKS, VOCABULARY


class Block(nn.Module):
    def __init__(self, width: int, heads: int, separate: bool) -> None:
        """DTensor cannot split a joint [Q | K | V] by heads, so for it the three are `separate`."""
        super().__init__()
        self.depth = width // heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv = nn.ModuleList(nn.Linear(width, n * width) for n in ([1, 1, 1] if separate else [3]))
        self.out = nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norm1(x)
        parts = [linear(normed) for linear in self.qkv]
        parts = parts if len(parts) == 3 else parts[0].chunk(3, -1)
        q, k, v = (part.unflatten(-1, (-1, self.depth)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))


class LlamaBlock(nn.Module):
    """With one product for [Q | K | V] and one for [gate | up], as ours has, and the rotary angles made once."""

    def __init__(self, width: int, heads: int, context: int) -> None:
        super().__init__()
        self.heads, self.depth = heads, width // heads
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv = nn.Linear(width, (heads + 2 * KV_HEADS) * self.depth, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 2 * FFN_WIDTH, bias=False)
        self.down = nn.Linear(FFN_WIDTH, width, bias=False)
        angles = torch.arange(context)[:, None] * 1e4 ** (-torch.arange(0, self.depth, 2) / self.depth)
        self.cos, self.sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.norm1(x)).unflatten(-1, (-1, self.depth)).transpose(1, 2)
        q, k, v = heads.split([self.heads, KV_HEADS, KV_HEADS], 1)
        q, k = (part * self.cos + part.roll(self.depth // 2, -1) * self.sin for part in (q, k))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.up(self.norm2(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Embeddings(nn.Module):
    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.zeros(context, width))
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.tokens(x) + self.positions


def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def make_step(workload: str, mode: str) -> Step:
    """PyTorch's pipelines take no tied weights, so there the head is its own."""
    layers, heads, width, context, _ = GPTS[workload]
    embeddings, head = Embeddings(width, context), nn.Linear(width, VOCABULARY, bias=False)
    if mode != "Pipelining":
        head.weight = embeddings.tokens.weight
    if workload == "llama":
        blocks: list[nn.Module] = [LlamaBlock(width, heads, context) for _ in range(layers)]
        model: nn.Module = nn.Sequential(embeddings.tokens, *blocks, nn.RMSNorm(width), head)
    else:
        blocks = [Block(width, heads, separate=mode == "DTensor") for _ in range(layers)]
        model = nn.Sequential(embeddings, *blocks, nn.LayerNorm(width), head)
    x = torch.randint(VOCABULARY, (GPT_BATCH // RANKS if mode in ("DDP", "FSDP2") else GPT_BATCH, context))
    mesh = init_device_mesh("cpu", (RANKS,))
    passes: Callable[[], object] = lambda: loss_of(model(x), x).backward()  # noqa: E731
    if mode == "DDP":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    elif mode == "FSDP2":
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh)
    elif mode == "DTensor":
        for block in blocks:
            plan = {name: ColwiseParallel() for name in ("qkv.0", "qkv.1", "qkv.2", "up")}
            parallelize_module(block, mesh, plan | {"out": RowwiseParallel(), "down": RowwiseParallel()})
    else:
        rank, middle = dist.get_rank(), 1 + layers // 2
        model = model[middle:] if rank else model[:middle]
        stage = PipelineStage(model, rank, RANKS, torch.device("cpu"))
        schedule = Schedule1F1B(stage, PIPELINE_MICRO_BATCHES, loss_fn=loss_of)
        passes = lambda: schedule.step(target=x) if rank else schedule.step(x)  # noqa: E731

    by_kind: dict[type, list[nn.Parameter]] = {}  # One fused update cannot mix tensors and DTensors.
    for parameter in model.parameters():
        by_kind.setdefault(type(parameter), []).append(parameter)
    optimizer = torch.optim.AdamW([{"params": group} for group in by_kind.values()], 1e-3, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        passes()
        optimizer.step()

    return step


if __name__ == "__main__":
    time_on_ranks(make_step, *sys.argv[1:])
