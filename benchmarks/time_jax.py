"""Time jitted JAX on two CPU devices of one process, on a batch that is already in memory: WORKLOAD"""

import math
import os
import sys
from collections.abc import Callable
from typing import Any

from benchmarks.timing import RANKS, WORKLOADS
from benchmarks.turns import Clock

os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={RANKS}"

import jax
import jax.numpy as jnp
import numpy as np
import optax


def network(recipe: str, hidden: tuple[int, ...] | None, weight: Callable[..., Any], x: Any) -> Any:
    """`weight(*shape)` gives the next parameter."""

    def dense(x: Any, width: int) -> Any:
        x = x.reshape(len(x), -1)
        return x @ weight(x.shape[1], width) + weight(width)

    def conv(x: Any, channels: int, size: int, padding: str = "SAME", stride: int = 1) -> Any:
        kernel, layouts = weight(size, size, x.shape[3], channels), ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layouts)

    def windows(x: Any) -> Any:
        return x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1)

    def norm(x: Any) -> Any:
        return jax.nn.standardize(x, (0, 1, 2)) * weight(x.shape[3]) + weight(x.shape[3])

    if recipe == "xla-convnet":
        for channels in (10, 20):
            x = norm(jax.nn.relu(windows(conv(x, channels, 5, "VALID") + weight(channels)).max((2, 4))))
        hidden = (50,)
    elif recipe == "flax-cnn":
        for channels in (32, 64):
            x = windows(jax.nn.relu(conv(x, channels, 3) + weight(channels))).mean((2, 4))
        hidden = (256,)
    elif recipe == "mlx-resnet":
        x = jax.nn.relu(norm(conv(x, 16, 3)))
        for channels in [16] * 3 + [32] * 3 + [64] * 3:
            extra = (channels - x.shape[3]) // 2
            y = norm(conv(jax.nn.relu(norm(conv(x, channels, 3, stride=2 if extra else 1))), channels, 3))
            x = jax.nn.relu(y + (jnp.pad(x[:, ::2, ::2], [(0, 0)] * 3 + [(extra, extra)]) if extra else x))
        x = x.mean((1, 2))
    for width in hidden or ():
        x = jax.nn.relu(dense(x, width))
    return dense(x, 10)


def main(workload: str) -> None:
    recipe, shape, batch_size, hidden, steps_per_turn = WORKLOADS[workload]
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.random((RANKS, batch_size // RANKS, *shape), np.float32))
    labels = jnp.asarray(rng.integers(0, 10, x.shape[:2]))
    parameters: list[Any] = []

    def create(*shape: int) -> Any:
        parameters.append(rng.standard_normal(shape, np.float32) / math.prod(shape[:-1]) ** 0.5)
        return parameters[-1]

    jax.eval_shape(lambda x: network(recipe, hidden, create, x), x[0])
    optimizer = {"xla-convnet": optax.sgd(1e-3, 0.5), "flax-cnn": optax.adamw(1e-3)}.get(
        recipe, optax.adam(1e-3)
    )

    def loss(parameters: list[Any], x: Any, labels: Any) -> Any:
        remaining = iter(parameters)
        logits = network(recipe, hidden, lambda *_: next(remaining), x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def update(state: Any, x: Any, labels: Any) -> Any:
        parameters, moments = state
        gradients = jax.lax.pmean(jax.grad(loss)(parameters, x, labels), "ranks")
        changes, moments = optimizer.update(gradients, moments, parameters)
        return optax.apply_updates(parameters, changes), moments

    compiled = jax.pmap(update, "ranks", donate_argnums=0)
    state = jax.tree.map(lambda leaf: np.stack([leaf] * RANKS), (parameters, optimizer.init(parameters)))
    x, labels = jax.pmap(lambda *batch: batch)(x, labels)

    def step() -> None:
        nonlocal state
        state = jax.block_until_ready(compiled(state, x, labels))

    Clock(steps_per_turn, rank=0, processes=1, version=f"jax {jax.__version__}").run(step)


if __name__ == "__main__":
    main(sys.argv[1])
