# mypy: allow-subclassing-any, allow-untyped-decorators
"""The `llama` recipe's model in Flax. in_flax.py trains it, with the GPT's optimiser."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from .exchange import CONTEXT, FFN_WIDTH, HEADS, KV_HEADS, LAYERS, WIDTH

DEPTH, PER_GROUP = WIDTH // HEADS, HEADS // KV_HEADS
Dense = partial(nn.Dense, use_bias=False)


def rotated(x: Any) -> Any:
    """Rotary positions as complex numbers, whose two parts are the two halves of a head."""
    angles = jnp.outer(jnp.arange(CONTEXT), 10_000.0 ** -(jnp.arange(0.0, DEPTH, 2) / DEPTH))
    real, imaginary = jnp.split(x, 2, axis=-1)
    z = (real + 1j * imaginary) * jnp.exp(1j * angles)[:, None]
    return jnp.concatenate([z.real, z.imag], axis=-1)


class Llama(nn.Module):
    vocabulary: int

    @nn.compact
    def __call__(self, tokens: Any) -> Any:
        embedding = nn.Embed(self.vocabulary, WIDTH, name="tokens")
        x = embedding(tokens)
        for number in range(1, LAYERS + 1):
            x += self.attention(x, nn.make_causal_mask(tokens), f"block{number}.attention.branch")
            x += self.mlp(x, f"block{number}.mlp.branch")
        return embedding.attend(nn.RMSNorm(1e-5, name="norm")(x))

    def attention(self, x: Any, mask: Any, name: str) -> Any:
        qkv = Dense((HEADS + 2 * KV_HEADS) * DEPTH, name=f"{name}.qkv")(
            nn.RMSNorm(1e-5, name=f"{name}.norm")(x)
        )
        groups = qkv.reshape(len(x), CONTEXT, KV_HEADS, PER_GROUP + 2, DEPTH)
        q = groups[:, :, :, :PER_GROUP].reshape(len(x), CONTEXT, HEADS, DEPTH)
        k, v = (jnp.repeat(groups[:, :, :, part], PER_GROUP, axis=2) for part in (-2, -1))
        y = nn.dot_product_attention(rotated(q), rotated(k), v, mask=mask)
        return Dense(WIDTH, name=f"{name}.out")(y.reshape(x.shape))

    def mlp(self, x: Any, name: str) -> Any:
        hidden = Dense(2 * FFN_WIDTH, name=f"{name}.up")(nn.RMSNorm(1e-5, name=f"{name}.norm")(x))
        gate, up = jnp.split(hidden, 2, axis=-1)
        return Dense(WIDTH, name=f"{name}.down")(nn.silu(gate) * up)
