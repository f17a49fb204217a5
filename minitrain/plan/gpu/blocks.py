"""What one GPU holds and does for one micro-batch in a block, in the embedding and in the head.

Weights, activations and messages have 2 bytes per value. The activations are those of Korthikanti et al. (2022),
table 2: for a GPT with dropout, sbh(10 + 24/t + 5as/ht) bytes per block.
"""

from dataclasses import dataclass

import numpy as np

from minitrain.nn.arrays import Array
from minitrain.plan.gpu.cluster import Cluster
from minitrain.plan.gpu.strategy import Strategy
from minitrain.plan.shape import ModelShape

# Of time: work, or waiting for a group's traffic.
CAUSES = ("compute", "tensor", "context", "experts", "data")
_BYTES_PER_LOGIT = 6  # In 16 bits, and in 32 for the softmax.


@dataclass(frozen=True)
class PieceCost:
    seconds: Array  # By pass (F, B, W), and by cause.
    sent: dict[str, float]  # Bytes by group, in all three passes.
    weights: float  # Parameters that every replica has.
    expert_weights: float = 0.0  # Those of this GPU's experts.
    kept: float = 0.0  # Bytes of activations, from the forward pass to the backward pass.
    passing: float = 0.0  # Bytes of activations that live only while this piece runs.


def block_cost(model: ModelShape, cluster: Cluster, strategy: Strategy) -> PieceCost:
    t, tokens, again = strategy.tp_size, _tokens(model, strategy), int(strategy.recompute)
    stream = 2 * tokens * model.width  # Bytes of the residual stream.
    # A GPU's share of what lies between the split layers.
    repeated = 1 / t if strategy.sequence_parallel else 1
    inner = 2 * (model.heads + model.kv_heads) * model.head_dim
    inner += model.active_experts * model.mlp_matrices * model.ffn_width
    routed = 2 * model.active_experts if model.experts else 0  # Each expert's input and output.
    activations = (4 + model.dropout + routed) * stream * repeated + 2 * tokens * inner / t
    scores = (5 if model.dropout else 2) * tokens * model.context * model.heads / t

    all_weights = model.attention_weights + max(model.experts, 1) // strategy.ep_size * model.mlp_weights
    used_weights = model.attention_weights + model.active_experts * model.mlp_weights
    products = _product_seconds(cluster, tokens, used_weights / t, all_weights / t)
    elementwise = cluster.memory_traffic * activations / cluster.memory_bandwidth
    attend, attend_back = _attention_seconds(model, cluster, strategy, scores)

    # Both halves of a block end in an all-reduce. Sequence parallelism sends the same bytes, as its two halves.
    tensor = 4 * cluster.ring_seconds(stream, t, 1)
    # Keys and values go round the ring while attention runs, and their gradients with them on the way back.
    c, keys = strategy.cp_size, 4 * tokens * model.kv_heads * model.head_dim / t
    ring = (c - 1) * cluster.send_seconds(keys, c, t)
    # Tokens travel to their experts, and back.
    x, dealt = strategy.ep_size, model.active_experts * stream * repeated
    expert = 2 * cluster.all_to_all_seconds(dealt, x, t * c)

    forward = np.array([products + elementwise + attend, tensor, max(ring - attend, 0), expert, 0])
    backward = np.array(
        [products + 2 * elementwise + attend_back, tensor, max(2 * ring - attend_back, 0), expert, 0]
    )
    if strategy.attention == "selective" and not again:
        backward[0] += attend
    kept = activations + (scores if strategy.attention == "stored" else 0)
    at_work = activations + (0 if strategy.attention == "flash" else scores)
    experts = model.experts // x * model.mlp_weights / t
    return PieceCost(
        seconds=np.array([forward, backward + again * forward, [products, 0, 0, 0, 0]]),
        sent={
            "tensor": (2 + again) * 4 * stream * (t - 1) / t,
            "context": (3 + again) * (c - 1) * keys,
            "experts": (2 + again) * 2 * dealt * (x - 1) / x,
        },
        weights=all_weights / t - experts + model.vector_weights,
        expert_weights=experts,
        kept=stream * repeated if again else kept,
        passing=at_work if again else at_work - kept,
    )


def embedding_cost(model: ModelShape, cluster: Cluster, strategy: Strategy) -> PieceCost:
    t, stream = strategy.tp_size, 2 * _tokens(model, strategy) * model.width
    seconds = np.zeros((3, len(CAUSES)))
    seconds[:, 0] = 2 * stream / cluster.memory_bandwidth
    seconds[0, 1] = 2 * cluster.ring_seconds(stream, t, 1)
    rows = model.vocabulary / t + (0 if model.is_llama else model.positions or model.context)
    return PieceCost(seconds, {"tensor": 2 * stream * (t - 1) / t}, rows * model.width)


def head_cost(model: ModelShape, cluster: Cluster, strategy: Strategy) -> PieceCost:
    """With the loss. The vocabulary is split over the tensor group."""
    t, tokens = strategy.tp_size, _tokens(model, strategy)
    weights, stream = model.vocabulary * model.width / t, 2 * tokens * model.width
    logits = _BYTES_PER_LOGIT * tokens * model.vocabulary / t
    seconds = np.zeros((3, len(CAUSES)))
    seconds[:, 0] = _product_seconds(cluster, tokens, weights, weights)
    seconds[:2, 0] += cluster.memory_traffic * logits / cluster.memory_bandwidth
    seconds[1, 1] = 2 * cluster.ring_seconds(stream, t, 1)
    return PieceCost(seconds, {"tensor": 2 * stream * (t - 1) / t}, weights, kept=logits)


def _tokens(model: ModelShape, strategy: Strategy) -> float:
    return strategy.micro_batch_size * model.context / strategy.cp_size


def _product_seconds(cluster: Cluster, tokens: float, used_weights: float, held_weights: float) -> float:
    """One of y = xW, dx and dW. The weights are read however few the tokens are, so small micro-batches are slow."""
    arithmetic = 2 * tokens * used_weights / (cluster.product_share * cluster.peak_flops)
    return arithmetic + 2 * held_weights / cluster.memory_bandwidth


def _attention_seconds(
    model: ModelShape, cluster: Cluster, strategy: Strategy, scores: float
) -> tuple[float, float]:
    """Forward and backward, for QKᵀ, the softmax and the product with V."""
    flops = 4 * _tokens(model, strategy) * model.context * model.heads * model.head_dim / strategy.tp_size
    seconds = flops / (cluster.product_share * cluster.peak_flops)
    # Flash attention skips the masked half, and makes the scores again: 5 products for 2.
    if strategy.attention == "flash":
        return seconds / 2 / cluster.flash_share, 2.5 * seconds / 2 / cluster.flash_share
    seconds += cluster.memory_traffic * scores / cluster.memory_bandwidth
    return seconds, 2 * seconds
