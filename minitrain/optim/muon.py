"""Muon (Jordan et al., 2024): momentum, made orthogonal, for the hidden matrices; AdamW for the rest.

A matrix's momentum is mostly a few large directions. Muon keeps its singular vectors and brings every singular
value near 1, so that the rare directions move as far as the common ones. That needs the whole matrix: under ZeRO
or tensor parallelism it is gathered first.
"""

import numpy as np

from minitrain.nn.arrays import Array
from minitrain.nn.embedding import Embedding, PositionEmbedding
from minitrain.nn.layer import Layer
from minitrain.nn.parameter import Parameter
from minitrain.optim.adam import AdamW
from minitrain.optim.optimizer import Optimizer, Rule


class Muon(Optimizer):
    """`beta1` and `beta2` are AdamW's."""

    state_names = ("momentum",)

    def __init__(
        self, weight_decay: float = 1e-2, *, momentum: float = 0.95, beta1: float = 0.9, beta2: float = 0.999
    ) -> None:
        self.weight_decay = weight_decay
        self.momentum = momentum
        self.beta1 = beta1
        self.beta2 = beta2

    def rules(self, model: Layer) -> dict[str, Rule]:
        adamw = Rule(AdamW(self.weight_decay, beta1=self.beta1, beta2=self.beta2))
        hidden = hidden_matrices(model)
        return {name: rule if name in hidden else adamw for name, rule in super().rules(model).items()}

    def update(
        self, weights: Array, gradient: Array, state: dict[str, Array], *, lr: float, count: int, decay: bool
    ) -> None:
        """With B in state["momentum"], and a convolution's kernel read as an (everything else, out) matrix:

        B ← μB + G
        O = orthogonalize(G + μB)                                Nesterov's step
        W ← W − lr·(0.2·√max(rows, columns)·O + weight_decay·W)

        That factor makes a step about as large as AdamW's, so that one rate serves both (Liu et al., 2025).
        """
        momentum = state["momentum"]
        momentum *= self.momentum
        momentum += gradient
        step = orthogonalize((gradient + self.momentum * momentum).reshape(-1, weights.shape[-1]))
        if decay:
            weights -= (lr * self.weight_decay) * weights
        weights -= (lr * 0.2 * max(step.shape) ** 0.5) * step.reshape(weights.shape)


def orthogonalize(matrix: Array) -> Array:
    """Roughly U Vᵀ for matrix = U S Vᵀ, by five Newton-Schulz steps X ← aX + (bA + cA²)X with A = X Xᵀ.

    A step keeps U and V, and takes each singular value s to as + bs³ + cs⁵. The coefficients make small values
    grow quickly, and leave them between about 0.7 and 1.2.
    """
    if matrix.shape[0] > matrix.shape[1]:  # So that A is the smaller of the two squares.
        return orthogonalize(matrix.T).T
    a, b, c = 3.4445, -4.7750, 2.0315
    x: Array = matrix / max(float(np.linalg.norm(matrix)), 1e-7)  # Now no singular value is above 1.
    for _ in range(5):
        gram = x @ x.T
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x


def hidden_matrices(model: Layer) -> set[str]:
    """The names of all matrices and kernels but the embeddings and the head, which is the last layer with one."""
    layers = model.named_layers().values()
    head = [layer for layer in layers if _matrices(layer)][-1:]
    embeddings = [layer for layer in layers if isinstance(layer, Embedding | PositionEmbedding)]
    hidden = _matrices(model).difference(*map(_matrices, embeddings + head))
    return {name for name, parameter in model.named_parameters().items() if parameter in hidden}


def _matrices(layer: Layer) -> set[Parameter]:
    return {parameter for parameter in layer.named_parameters().values() if len(parameter.shape) in (2, 4)}
