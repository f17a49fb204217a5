# mypy: allow-subclassing-any
"""`haiku-resnet` in Haiku and optax under pmap, with jmp's policies and loss scale in fp16."""

from functools import partial
from pathlib import Path
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import jmp
import numpy as np
import optax

from .exchange import FIRST_LOSS_SCALE, REPLICAS, SCALE_GROWTH_EVERY, THEIRS, Notes, Problem, Tensors

_NAMES = {"w": "weight", "b": "bias", "scale": "weight", "offset": "bias"}
conv = partial(hk.Conv2D, kernel_shape=3, with_bias=False)
norm = partial(hk.BatchNorm, create_scale=True, create_offset=True, decay_rate=0.9)


class Block(hk.Module):
    def __call__(self, x: Any, channels: int, training: bool) -> Any:
        stride = 1 if x.shape[-1] == channels else 2
        y = jax.nn.relu(norm(name="bn1")(conv(channels, stride=stride, name="conv1")(x), training))
        y = norm(name="bn2")(conv(channels, name="conv2")(y), training)
        if stride == 2:
            x = jnp.pad(x[:, ::2, ::2], ((0, 0), (0, 0), (0, 0), (channels // 4, channels // 4)))
        return jax.nn.relu(x + y)


class ResNet32(hk.Module):
    def __call__(self, x: Any, training: bool) -> Any:
        x = jax.nn.relu(norm(name="bn")(conv(16, name="conv")(x), training))
        for number, channels in enumerate([16] * 5 + [32] * 5 + [64] * 5, start=1):
            x = Block(name=f"block{number}")(x, channels, training)
        return hk.Linear(10, name="fc")(x.mean(axis=(1, 2)))


def layer_name(module: str) -> str:
    """From "net/block1/bn2", or "net/block1/bn2/~/mean_ema", to "block1.branch.bn2"."""
    return ".branch.".join(module.partition("/~")[0].split("/")[1:])


def by_name(params: Any) -> Tensors:
    """BatchNorm's (1, 1, 1, C) becomes (C,)."""
    return {
        f"{layer_name(module)}.{_NAMES[key]}": value if key == "w" else value.reshape(-1)
        for module, key, value in hk.data_structures.traverse(params)
    }


def statistics_by_name(state: Any) -> Tensors:
    return {
        f"{layer_name(module)}.running_{'mean' if 'mean_ema' in module else 'var'}": value.reshape(-1)
        for module, key, value in hk.data_structures.traverse(state)
        if key == "average"
    }


def first_replica(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], jax.device_get(tree))


def replicas_mean(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.mean(axis=0).astype(leaf.dtype), jax.device_get(tree))


def train(problem: Problem) -> None:
    jax.config.update("jax_num_cpu_devices", REPLICAS)
    jax.config.update("jax_enable_x64", problem.precision == "fp64")
    # Optimising takes longer than ten steps do, except in float64, whose convolution is a compiled loop.
    jax.config.update("jax_disable_most_optimizations", problem.precision != "fp64")
    mixed = problem.precision == "fp16"
    policy = jmp.get_policy("params=float32,compute=float16,output=float32")
    if mixed:
        hk.mixed_precision.set_policy(ResNet32, policy)
        hk.mixed_precision.set_policy(hk.BatchNorm, jmp.get_policy("p=float32,c=float32,o=float16"))
    net = hk.without_apply_rng(hk.transform_with_state(lambda *given: ResNet32(name="net")(*given)))
    curve = optax.cosine_onecycle_schedule(problem.schedule_steps, 0.1 * problem.labels.shape[1] / 128)

    def schedule(count: Any) -> Any:
        return curve(count.astype(int))  # optax counts in int32, and would then divide in float32.

    rule = optax.sgd(schedule, momentum=0.9)

    def share_of_loss(params: Any, state: Any, scale: Any, x: Any, labels: Any) -> Any:
        """The replicas' shares add up to the loss. Their means would overflow at half the scale."""
        logits, state = net.apply(params, state, x, True)
        decaying = [value for module, _, value in hk.data_structures.traverse(params) if "/bn" not in module]
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        loss = (loss + 1e-4 * sum(optax.l2_loss(value).sum() for value in decaying)) / REPLICAS
        return scale.scale(loss), (loss, logits, state)

    def step(carried: Any, x: Any, labels: Any) -> Any:
        params, state, opt_state, scale = carried
        grads, (loss, logits, new_state) = jax.grad(share_of_loss, has_aux=True)(
            params, state, scale, x, labels
        )
        grads = jax.lax.psum(policy.cast_to_compute(grads) if mixed else grads, "replica")
        grads = scale.unscale(policy.cast_to_param(grads) if mixed else grads)
        finite = jmp.all_finite(grads)
        updates, new_opt_state = rule.update(grads, opt_state)
        updated = (optax.apply_updates(params, updates), new_state, new_opt_state)
        numbers = {"loss": jax.lax.psum(loss, "replica"), "lr": schedule(opt_state[1].count)}
        new_scale = scale.adjust(finite)
        if mixed:
            numbers |= {"loss_scale": scale.loss_scale, "skipped": ~finite}
            numbers |= {"next_loss_scale": new_scale.loss_scale, "finite_steps": new_scale.counter}
        kept = jmp.select_tree(finite, updated, (params, state, opt_state))
        return (*kept, new_scale), grads, logits, numbers

    def starting_value(module: str, key: str, like: Any) -> Any:
        return problem.weights[f"{layer_name(module)}.{_NAMES[key]}"].reshape(like.shape)

    shapes, state_shapes = jax.eval_shape(lambda x: net.init(jax.random.key(0), x, True), problem.x[0])
    params = hk.data_structures.map(starting_value, shapes)
    state = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), state_shapes)
    scale = jmp.NoOpLossScale()
    if mixed:
        scale = jmp.DynamicLossScale(jnp.float32(FIRST_LOSS_SCALE), period=SCALE_GROWTH_EVERY)
    carried = jax.tree.map(
        lambda leaf: np.stack([leaf] * REPLICAS), (params, state, rule.init(params), scale)
    )
    parallel_step = jax.pmap(step, axis_name="replica")

    def look() -> tuple[Tensors, Tensors]:
        weights = by_name(first_replica(carried[0])) | statistics_by_name(replicas_mean(carried[1]))
        return by_name(first_replica(grads)), weights

    notes = Notes(len(problem.x))
    for x, labels in problem.batches():
        carried, grads, logits, numbers = parallel_step(carried, x, labels)
        notes.step(look, logits, **first_replica(numbers))
    evaluate = jax.jit(lambda params, state, x: net.apply(params, state, x, False)[0])
    test_logits = evaluate(first_replica(carried[0]), replicas_mean(carried[1]), problem.test_x)
    momentum = {"velocity": by_name(first_replica(carried[2])[0].trace)}
    notes.finish(Path(THEIRS), test_logits, momentum, "jax dm-haiku optax jmp")


if __name__ == "__main__":
    train(Problem())
