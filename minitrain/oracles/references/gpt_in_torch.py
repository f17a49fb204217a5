# mypy: allow-subclassing-any
"""The `gpt` recipe's model and optimiser in PyTorch. in_torch.py trains it."""

import math
from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

from .exchange import CONTEXT, HEADS, LAYERS, WARMUP_STEPS, WIDTH


def named(**modules: Any) -> Any:
    return nn.Sequential(OrderedDict(modules))


class Residual(nn.Module):
    def __init__(self, norm: Any, **modules: Any) -> None:
        super().__init__()
        self.branch = named(norm=norm, **modules)

    def forward(self, x: Any) -> Any:
        return x + self.branch(x)


class Heads(nn.Module):
    def forward(self, x: Any) -> Any:
        q, k, v = x.unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


class GELU(nn.Module):
    def forward(self, x: Any) -> Any:
        if (x.device.type, x.dtype) != ("xla", torch.float64):
            return F.gelu(x, approximate="tanh")
        # torch-xla's own is only as close as float32 constants allow.
        return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


class GPT(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        for number in range(1, LAYERS + 1):
            attention = Residual(
                nn.LayerNorm(WIDTH),
                qkv=nn.Linear(WIDTH, 3 * WIDTH),
                heads=Heads(),
                out=nn.Linear(WIDTH, WIDTH),
            )
            mlp = Residual(
                nn.LayerNorm(WIDTH),
                up=nn.Linear(WIDTH, 4 * WIDTH),
                gelu=GELU(),
                down=nn.Linear(4 * WIDTH, WIDTH),
            )
            self.add_module(f"block{number}", named(attention=attention, mlp=mlp))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens: Any) -> Any:
        x = self.tokens(tokens) + self.positions.weight
        for number in range(1, LAYERS + 1):
            x = self.get_submodule(f"block{number}")(x)
        return F.linear(self.norm(x), self.tokens.weight)


def optimizer_and_schedule(model: Any, steps: int) -> tuple[Any, Any]:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.99))
    climb = LinearLR(optimizer, 1 / (WARMUP_STEPS + 1), total_iters=WARMUP_STEPS)
    fall = CosineAnnealingLR(optimizer, steps - WARMUP_STEPS, eta_min=1e-4)
    return optimizer, SequentialLR(optimizer, [climb, fall], [WARMUP_STEPS])


def clip(parameters: list[Any]) -> None:
    """To a norm of 1. `clip_grad_norm_` would divide by the norm plus 1e-6, so that is taken off first."""
    norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters])
    nn.utils.clip_grads_with_norm_(parameters, 1.0, norm - 1e-6)
