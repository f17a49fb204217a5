# mypy: allow-subclassing-any, allow-untyped-decorators
"""`flax-cnn`, `mlp`, `gpt` and `llama` in Flax and optax, driven by RedCoast's Trainer, which uses pmap."""

from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import redco
from flax.jax_utils import unreplicate

from . import gpt_in_flax, llama_in_flax
from .exchange import LR_DECAY_EVERY, REPLICAS, THEIRS, Array, Notes, Problem, Tensors, is_embedding


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x: Any) -> Any:
        for name, channels in (("conv1", 32), ("conv2", 64)):
            x = nn.relu(nn.Conv(channels, (3, 3), name=name)(x))
            x = nn.avg_pool(x, (2, 2), strides=(2, 2))
        x = nn.relu(nn.Dense(256, name="fc1")(x.reshape(len(x), -1)))
        return nn.Dense(10, name="fc2")(x)


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x: Any) -> Any:
        x = nn.relu(nn.Dense(256, name="fc1")(x.reshape(len(x), -1)))
        return nn.Dense(10, name="fc2")(x)


class Deployer(redco.Deployer):
    """The Trainer returns nothing from a step; it logs the loss and the rate here."""

    def log_metrics(self, metrics: dict[str, Any], step: int) -> None:
        self.metrics = metrics


def keep_gradients() -> Any:
    """An optax transformation that changes nothing, and whose state is the last gradient it saw."""
    return optax.GradientTransformation(lambda params: params, lambda grads, *_: (grads, grads))


def to_tree(weights: Tensors) -> dict[str, Any]:
    """Flax has a word for each kind of weight."""
    tree: dict[str, Any] = {}
    for name, values in weights.items():
        layer, _, key = name.rpartition(".")
        if key == "weight":
            key = "embedding" if is_embedding(name) else "scale" if values.ndim == 1 else "kernel"
        tree.setdefault(layer, {})[key] = values
    return tree


def by_name(tree: Any) -> Tensors:
    return {
        f"{layer}.{key if key == 'bias' else 'weight'}": value
        for layer, leaves in tree.items()
        for key, value in leaves.items()
    }


def train(problem: Problem) -> None:
    jax.config.update("jax_num_cpu_devices", REPLICAS)
    jax.config.update("jax_enable_x64", problem.precision == "fp64")

    def schedule(count: Any) -> Any:
        return curve(count.astype(int))  # optax counts in int32, and would then divide in float32.

    model: Any
    if language_model := {"gpt": gpt_in_flax.GPT, "llama": llama_in_flax.Llama}.get(problem.recipe):
        curve = gpt_in_flax.curve(problem.schedule_steps)
        model, rule = language_model(problem.vocabulary), gpt_in_flax.rule(schedule)
    elif problem.recipe == "mlp":
        curve = optax.exponential_decay(0.01, LR_DECAY_EVERY, 0.9, staircase=True)
        model, rule = MLP(), optax.adam(schedule)
    else:
        curve = optax.constant_schedule(1e-3)
        model, rule = CNN(), optax.adamw(schedule, weight_decay=1e-4)
    forward = jax.jit(lambda params, x: model.apply({"params": params}, x))

    def loss_fn(rng: Any, state: Any, params: Any, batch: Any, is_training: bool) -> Any:
        logits = state.apply_fn({"params": params}, batch["x"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    def collate(examples: list[tuple[int, int]]) -> dict[str, Array]:
        """The Trainer always shuffles. It is given one batch at a time, and here the order is put back."""
        steps, rows = np.array(sorted(examples)).T
        return {"x": problem.x[steps, rows], "labels": problem.labels[steps, rows]}

    deployer = Deployer(jax_seed=0, verbose=False, n_processes=1)
    trainer = redco.Trainer(
        deployer=deployer,
        collate_fn=collate,
        apply_fn=model.apply,
        loss_fn=loss_fn,
        params=jax.tree.map(jnp.asarray, to_tree(problem.weights)),
        optimizer=optax.chain(keep_gradients(), rule),
        lr_schedule_fn=schedule,
        compute_dtype=np.dtype("float64" if problem.precision == "fp64" else "float32"),
    )

    def weights() -> Any:
        return unreplicate(trainer.state.params)

    def look() -> tuple[Tensors, Tensors]:
        return by_name(unreplicate(trainer.state.opt_state[0])), by_name(weights())

    notes = Notes(len(problem.x))
    for step, x in enumerate(problem.x):
        logits = forward(weights(), x)
        trainer.train([(step, row) for row in range(len(x))], per_device_batch_size=len(x) // REPLICAS)
        notes.step(look, logits, loss=deployer.metrics["loss"], lr=deployer.metrics["lr"])
    state = unreplicate(trainer.state.opt_state)
    moments = {"m": by_name(optax.tree.get(state, "mu")), "v": by_name(optax.tree.get(state, "nu"))}
    notes.finish(Path(THEIRS), forward(weights(), problem.test_x), moments, "jax flax optax redco")


if __name__ == "__main__":
    train(Problem())
