"""The optimiser's contract."""

from typing import NamedTuple

from minitrain.nn.arrays import Array
from minitrain.nn.hyperparameters import Scalar, as_call, plain, public_settings
from minitrain.nn.layer import Layer


class Rule(NamedTuple):
    """How one parameter is updated: by this optimiser, at this multiple of the step's learning rate."""

    optimizer: "Optimizer"
    lr_scale: float = 1.0


class Optimizer:
    """An update with explicit state. It is given one whole tensor at a time, unless it is `elementwise`."""

    # Whether element i's update depends on element i alone. That is all ZeRO needs: a rank may then update any
    # flat slice of the weights and get the bits that one process would. Otherwise tensors must be gathered.
    elementwise = False

    # The state arrays, each shaped like the weights and starting at zero.
    state_names: tuple[str, ...] = ()

    def update(
        self, weights: Array, gradient: Array, state: dict[str, Array], *, lr: float, count: int, decay: bool
    ) -> None:
        """Change `weights` and `state` in place, and leave `gradient` as it is.

        `count` numbers the updates from 1. `decay` is false for weights that are exempt from weight decay.
        """
        raise NotImplementedError

    def rules(self, model: Layer) -> dict[str, Rule]:
        """The rule for each parameter that is not frozen, by name."""
        return {name: Rule(self) for name, p in model.named_parameters().items() if not p.frozen}

    def describe(self) -> dict[str, Scalar]:
        """The class and the hyperparameters, as JSON can hold them."""
        scalars = {name: value for name, value in public_settings(self).items() if isinstance(value, Scalar)}
        return {"class": type(self).__name__, **scalars}

    def __repr__(self) -> str:
        settings = {
            name: repr(value) for name, value in public_settings(self).items() if name not in vars(Optimizer)
        }
        return as_call(type(self).__name__, settings)

    def __init_subclass__(cls) -> None:
        """What held for a parent's `update` says nothing about a new one."""
        if "update" in vars(cls) and "elementwise" not in vars(cls):
            cls.elementwise = False

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, plain(value))
