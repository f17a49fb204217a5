"""Stochastic gradient descent."""

from minitrain.nn.arrays import Array
from minitrain.optim.optimizer import Optimizer


class SGD(Optimizer):
    elementwise = True

    def __init__(self, momentum: float = 0.0, *, nesterov: bool = False) -> None:
        self.momentum = momentum
        self.nesterov = nesterov
        self.state_names = ("velocity",) if momentum else ()

    def update(
        self, weights: Array, gradient: Array, state: dict[str, Array], *, lr: float, count: int, decay: bool
    ) -> None:
        """b ← μb + g, then w ← w − lr·b, with b in state["velocity"]. Nesterov's step is g + μb instead.

        Without momentum there is no state, and w ← w − lr·g.
        """
        step = gradient
        if self.momentum:
            velocity = state["velocity"]
            velocity *= self.momentum
            velocity += gradient
            step = gradient + self.momentum * velocity if self.nesterov else velocity
        weights -= lr * step
