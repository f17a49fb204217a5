"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019)."""

import numpy as np

from minitrain.nn.arrays import Array
from minitrain.optim.optimizer import Optimizer


class Adam(Optimizer):
    elementwise = True
    state_names = ("m", "v")

    def __init__(
        self, *, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8, bias_correction: bool = True
    ) -> None:
        self.beta1 = beta1
        self.beta2 = beta2
        self.eps = eps
        self.bias_correction = bias_correction

    def update(
        self, weights: Array, gradient: Array, state: dict[str, Array], *, lr: float, count: int, decay: bool
    ) -> None:
        """With t = count, and m and v in `state`:

        m ← β₁m + (1 − β₁)g          m̂ = m / (1 − β₁ᵗ)
        v ← β₂v + (1 − β₂)g²         v̂ = v / (1 − β₂ᵗ)
        w ← w − lr·m̂ / (√v̂ + eps)

        Without bias correction, m̂ = m and v̂ = v.
        """
        m, v = state["m"], state["v"]
        scratch = (1 - self.beta1) * gradient
        m *= self.beta1
        m += scratch
        np.square(gradient, out=scratch)
        scratch *= 1 - self.beta2
        v *= self.beta2
        v += scratch
        # Both corrections fold into scalars, which saves two passes over the arrays.
        m_correction = 1 - self.beta1**count if self.bias_correction else 1.0
        root_v_correction = (1 - self.beta2**count) ** 0.5 if self.bias_correction else 1.0
        np.sqrt(v, out=scratch)
        scratch += self.eps * root_v_correction
        np.divide(m, scratch, out=scratch)
        scratch *= lr * root_v_correction / m_correction
        weights -= scratch


class AdamW(Adam):
    elementwise = True

    def __init__(
        self, weight_decay: float = 1e-2, *, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8
    ) -> None:
        super().__init__(beta1=beta1, beta2=beta2, eps=eps)
        self.weight_decay = weight_decay

    def update(
        self, weights: Array, gradient: Array, state: dict[str, Array], *, lr: float, count: int, decay: bool
    ) -> None:
        """w ← w − lr·(m̂/(√v̂ + eps) + weight_decay·w): the decay bypasses the moments."""
        if decay:
            weights -= (lr * self.weight_decay) * weights
        super().update(weights, gradient, state, lr=lr, count=count, decay=decay)
