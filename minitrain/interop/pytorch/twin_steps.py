"""The same few steps on one batch, here and in PyTorch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from minitrain import nn
from minitrain.comm import Communicator
from minitrain.engine.engine import Engine
from minitrain.errors import UsageError
from minitrain.interop.pytorch.state_dict import as_array
from minitrain.interop.pytorch.twins import Twins, channels_first
from minitrain.nn.arrays import Array
from minitrain.nn.checks.tokens import IGNORED
from minitrain.nn.losses import Loss
from minitrain.optim import Optimizer


@dataclass(frozen=True)
class Step:
    """All in minitrain's layouts. The loss and the gradients are without any weight decay."""

    outputs: Array
    loss: float
    gradients: dict[str, Array]
    weights: dict[str, Array]  # After the update, with the running statistics.


@dataclass(frozen=True)
class OurRun:
    """minitrain's side. It holds nothing of PyTorch's, so the ranks need not import that."""

    model: nn.Layer
    start: dict[str, Array]
    x: Array
    targets: Array
    loss: Loss
    optimizer: Optimizer
    lr: float
    l2: float
    stage: str
    steps: int
    mesh: dict[str, Any]  # The Engine's options for it.

    def train(self, comm: Communicator) -> list[Step]:
        engine = Engine(
            self.model, self.optimizer, stage=self.stage, precision="fp64", l2=self.l2, comm=comm, **self.mesh
        )
        engine.load_weights(self.start)
        mine = np.array_split(np.arange(len(self.x)), engine.mesh.data.size)[engine.mesh.data.rank]
        history, weights = [], self.start
        # PyTorch's mean leaves out the ignored targets.
        counted = np.mean(self.targets != IGNORED) if self.loss is nn.token_cross_entropy else 1.0
        for _ in range(self.steps):
            outputs, cache = engine.forward(self.x[mine], indices=mine)
            losses, doutputs = (None, None) if outputs is None else self.loss(outputs, self.targets[mine])
            engine.backward(None if doutputs is None else doutputs / counted, cache, mean_over=len(self.x))
            gradients = {
                name: gradient - self.l2 * self.decays(name) * weights[name]
                for name, gradient in engine.gradients().items()
            }
            engine.update(self.lr)
            weights = engine.weights()
            by_replica = filter(None, comm.all_gather_objects((outputs, losses) if engine.reports else None))
            all_outputs, all_losses = map(np.concatenate, zip(*by_replica, strict=True))
            history.append(Step(all_outputs, float(all_losses.mean() / counted), gradients, weights))
        return history

    def decays(self, name: str) -> bool:
        parameter = self.model.named_parameters()[name]
        return parameter.decay and not parameter.frozen


def torch_step(twins: Twins, run: OurRun, optimizer: Any, loss: Any, replicas: int) -> Step:
    """Each replica takes its share of the batch from the same statistics, which then become their mean."""
    import torch

    module, parameters = twins.module, twins.model.named_parameters()
    statistics = [twins.tensor(name) for name in twins.model.named_buffers()]
    before, means = [tensor.clone() for tensor in statistics], [torch.zeros_like(t) for t in statistics]
    module.zero_grad()
    outputs, total = [], 0.0
    for share in np.array_split(np.arange(len(run.x)), replicas):
        _assign(statistics, before)
        output = forward(module, run.x[share])
        value = loss(output, torch.from_numpy(channels_first(run.targets[share]))) * len(share) / len(run.x)
        value.backward()
        outputs.append(as_array(output))
        total += value.item()
        means = [mean + t * len(share) / len(run.x) for mean, t in zip(means, statistics, strict=True)]
    _assign(statistics, means)
    gradients = {}
    for name, parameter in parameters.items():
        gradient = twins.tensor(name).grad
        gradients[name] = np.zeros(parameter.shape) if gradient is None else twins.ours(name, gradient)
    optimizer.step()
    return Step(np.concatenate(outputs), total, gradients, twins.weights())


def forward(module: Any, x: Array) -> Any:
    import torch

    output = module(torch.tensor(channels_first(x)))
    if not torch.is_tensor(output):
        raise UsageError(f"the module must return one tensor, not a {type(output).__name__}")
    return output


def torch_cross_entropy(outputs: Any, targets: Any) -> Any:
    """The mean over examples, and over tokens if there are any."""
    import torch

    return torch.nn.functional.cross_entropy(outputs.flatten(0, -2), targets.flatten().long())


def _assign(tensors: list[Any], values: list[Any]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)
