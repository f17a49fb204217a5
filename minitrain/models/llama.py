"""Llama's architecture (Touvron et al., 2023): tokens (N, L) → logits for each next token (N, L, V).

It is GPT-2 with RMSNorm for LayerNorm, rotary positions for a table of them, grouped-query attention, SwiGLU for
GELU, and no biases.
"""

import math

from minitrain import nn
from minitrain.errors import UsageError
from minitrain.nn.rotary import Scaling
from minitrain.validation import whole_number

_DEVIATION = 0.02


def llama(
    vocabulary: int,
    *,
    layers: int = 4,
    heads: int = 4,
    kv_heads: int | None = None,
    width: int = 128,
    ffn_width: int | None = None,
    head_dim: int | None = None,
    rope_theta: float = 10_000.0,
    rope_scaling: Scaling | None = None,
    norm_eps: float = 1e-5,
    tied: bool = True,
    dropout: float = 0.0,
    experts: int | None = None,
    active_experts: int = 2,
) -> nn.Sequential:
    """An embedding, `layers` blocks, an RMSNorm, and a head that shares the embedding's weight if `tied`.

    With `experts`, each block has so many MLPs, and a token goes through `active_experts` of them.
    """
    whole_number("vocabulary", vocabulary, least=1)
    whole_number("layers", layers, least=1)
    kv_heads, ffn_width, head_dim = llama_sizes(width, heads, kv_heads, ffn_width, head_dim)
    last = _DEVIATION / (2 * layers) ** 0.5  # 2·layers branches add to x, so each starts smaller.

    def mixture() -> dict[str, nn.Layer]:
        mlps = [
            nn.Sequential(**_mlp(width, ffn_width, last)) for _ in range(whole_number("experts", experts, 1))
        ]
        return {"mixture": nn.MixtureOfExperts(width, mlps, active=active_experts)}

    def block() -> nn.Sequential:
        """x ← x + attention(x) lets tokens read from each other; x ← x + mlp(x) works on each by itself."""
        attention = nn.Sequential(
            norm=nn.RMSNorm(width, eps=norm_eps),
            qkv=_linear(width, (heads + 2 * kv_heads) * head_dim),
            heads=nn.GroupedQueryAttention(
                heads, kv_heads, theta=rope_theta, scaling=rope_scaling, dropout=dropout
            ),
            out=_linear(heads * head_dim, width, last),
            dropout=nn.Dropout(dropout),
        )
        mlp = nn.Sequential(
            norm=nn.RMSNorm(width, eps=norm_eps),
            **(_mlp(width, ffn_width, last) if experts is None else mixture()),
            dropout=nn.Dropout(dropout),
        )
        both = nn.Sequential(attention=nn.Residual(attention), mlp=nn.Residual(mlp))
        both.is_unit = True
        return both

    tokens = _embedding(vocabulary, width)
    return nn.Sequential(
        tokens=tokens,
        dropout=nn.Dropout(dropout),
        **{f"block{number}": block() for number in range(1, layers + 1)},
        norm=nn.RMSNorm(width, eps=norm_eps),
        head=nn.Unembedding(tokens if tied else _embedding(vocabulary, width)),
    )


def _mlp(width: int, ffn_width: int, last: float) -> dict[str, nn.Layer]:
    """One product gives both halves, [gate | up]."""
    return {
        "up": _linear(width, 2 * ffn_width),
        "swiglu": nn.SwiGLU(),
        "down": _linear(ffn_width, width, last),
    }


def _linear(inputs: int, outputs: int, deviation: float = _DEVIATION) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False, weight_init=nn.init.normal(deviation))


def _embedding(vocabulary: int, width: int) -> nn.Embedding:
    return nn.Embedding(vocabulary, width, weight_init=nn.init.normal(_DEVIATION))


def llama_sizes(
    width: int, heads: int, kv_heads: int | None, ffn_width: int | None, head_dim: int | None
) -> tuple[int, int, int]:
    """(kv_heads, ffn_width, head_dim), checked, with the default for each that is None."""
    sizes = {
        "width": width,
        "heads": heads,
        "kv_heads": kv_heads,
        "ffn_width": ffn_width,
        "head_dim": head_dim,
    }
    for name, size in sizes.items():
        if size is not None:
            whole_number(name, size, least=1)
    if head_dim is None and width % heads:
        raise UsageError(f"the heads share the width equally, and {heads} does not divide {width}")
    kv_heads, head_dim = kv_heads or heads, head_dim or width // heads
    if heads % kv_heads:
        raise UsageError(
            f"the heads share the key-value heads equally, and {kv_heads} does not divide {heads}"
        )
    if head_dim % 2:
        raise UsageError(
            f"rotary positions turn pairs of columns, so a head's width must be even, not {head_dim}"
        )
    # Three matrices of 8/3 × width cost what GPT-2's two of 4 × width do. Rounded up, it splits as the heads do.
    multiple = math.lcm(8, heads)
    return kv_heads, ffn_width or multiple * math.ceil(8 * width / (3 * multiple)), head_dim
