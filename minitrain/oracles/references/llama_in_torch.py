# mypy: allow-subclassing-any
"""The `llama` recipe's model in PyTorch. in_torch.py trains it, with the GPT's optimiser."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .exchange import CONTEXT, FFN_WIDTH, HEADS, KV_HEADS, LAYERS, WIDTH
from .gpt_in_torch import Residual, named

DEPTH = WIDTH // HEADS


def rotated(x: Any) -> Any:
    """Rotary positions as complex numbers, whose two parts are the two halves of a head."""
    angles = torch.outer(torch.arange(CONTEXT), 10_000 ** -(torch.arange(0, DEPTH, 2) / DEPTH))
    z = torch.complex(*x.chunk(2, dim=-1)) * torch.exp(1j * angles)
    return torch.cat([z.real, z.imag], dim=-1)


class Heads(nn.Module):
    def forward(self, x: Any) -> Any:
        groups = x.unflatten(2, (KV_HEADS, -1, DEPTH)).split([HEADS // KV_HEADS, 1, 1], dim=3)
        q, k, v = (part.flatten(2, 3).transpose(1, 2) for part in groups)
        y = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
        return y.transpose(1, 2).flatten(2)


class SwiGLU(nn.Module):
    def forward(self, x: Any) -> Any:
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up


def norm() -> Any:
    return nn.RMSNorm(WIDTH, eps=1e-5)


def linear(inputs: int, outputs: int) -> Any:
    return nn.Linear(inputs, outputs, bias=False)


class Llama(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, WIDTH)
        for number in range(1, LAYERS + 1):
            qkv = linear(WIDTH, (HEADS + 2 * KV_HEADS) * DEPTH)
            attention = Residual(norm(), qkv=qkv, heads=Heads(), out=linear(WIDTH, WIDTH))
            mlp = Residual(
                norm(), up=linear(WIDTH, 2 * FFN_WIDTH), swiglu=SwiGLU(), down=linear(FFN_WIDTH, WIDTH)
            )
            self.add_module(f"block{number}", named(attention=attention, mlp=mlp))
        self.norm = norm()

    def forward(self, tokens: Any) -> Any:
        x = self.tokens(tokens)
        for number in range(1, LAYERS + 1):
            x = self.get_submodule(f"block{number}")(x)
        return F.linear(self.norm(x), self.tokens.weight)
