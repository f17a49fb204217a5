"""Why a gradient, a running statistic or an updated weight may differ, when all before it agreed."""

import math
from typing import Any

from minitrain import nn
from minitrain.interop.pytorch.twin_steps import OurRun
from minitrain.interop.pytorch.twins import Twins


def of_loss(ours: float, theirs: float, share: int) -> str:
    if math.isclose(theirs, ours * share, rel_tol=1e-6):
        return "torch_loss gives the sum over the examples, and should give their mean"
    return "`loss` and `torch_loss` are different functions"


def of_gradient(twins: Twins, name: str) -> str:
    if twins.model.named_parameters()[name].frozen == twins.tensor(name).requires_grad:
        return "it is frozen on one side only"
    return "a backward pass in its layer or after it, or a detach(); nn.check_gradients tests those here"


def of_statistic(twins: Twins, name: str) -> str:
    (layer, twin), buffer = twins.layers(name), twins.model.named_buffers()[name]
    momentum = getattr(twin, "momentum", None)
    if momentum is None or not math.isclose(momentum, 1 - buffer.momentum):
        return (
            f"momentum is the old value's share here and the new one's in PyTorch, so {buffer.momentum:g} here "
            f"is {1 - buffer.momentum:g} there, not {momentum}"
        )
    if isinstance(layer, nn.BatchNorm) and (buffer.debias or not layer.unbiased):
        return "PyTorch's rule is BatchNorm's unbiased=True, debias=False"
    return ""


def of_weight(twins: Twins, name: str, run: OurRun, torch_optimizer: Any) -> str:
    tensor = twins.tensor(name)
    group = next((g for g in torch_optimizer.param_groups if any(p is tensor for p in g["params"])), None)
    if group is None:
        return "torch_optimizer was not given this parameter"
    ours, kind = run.optimizer.describe(), type(torch_optimizer).__name__
    decay = (ours.get("weight_decay") or run.l2) if run.decays(name) else 0
    their_decay = group.get("weight_decay", 0)
    causes = []
    if their_decay and not run.decays(name):
        causes.append(
            f"the decay exemptions: PyTorch decays it by {their_decay:g}, but here it is exempt, as norm layers are. "
            "Put it in a parameter group with weight_decay=0, or set its `decay` here"
        )
    elif decay != their_decay:
        causes.append(f"its weight decay is {decay:g} here and {their_decay:g} in PyTorch")
    elif decay and bool(run.l2) == bool(kind == "AdamW" or group.get("decoupled_weight_decay")):
        causes.append(
            "the weight_decay of PyTorch's SGD and Adam is `l2` here, and only its AdamW's is AdamW's"
        )
    if str(ours["class"]).removesuffix("W") != kind.removesuffix("W"):
        causes.append(f"the optimiser is {ours['class']} here and {kind} in PyTorch")
    betas = dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
    theirs = {"bias_correction": True, **group, **betas}
    settings = {"amsgrad": False, "dampening": 0, "maximize": False, **ours, "lr": run.lr}
    for key, value in settings.items():
        if key != "weight_decay" and theirs.get(key, value) != value:
            causes.append(f"the optimiser's {key} is {value} here and {theirs[key]} in PyTorch")
    return "; and ".join(causes)
