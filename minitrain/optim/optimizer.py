"""The optimiser's contract."""

from minitrain.nn.arrays import Array
from minitrain.nn.hyperparameters import Scalar, call, plain, public_settings


class Optimizer:
    """An elementwise update rule with explicit state.

    Element i's update depends on element i alone. That is all ZeRO needs: a rank may update any slice of
    the weights and get the bits that one process would.
    """

    # The state arrays, each shaped like the weights and starting at zero.
    state_names: tuple[str, ...] = ()

    def update(
        self, weights: Array, gradient: Array, state: dict[str, Array], *, lr: float, count: int, decay: bool
    ) -> None:
        """Change `weights` and `state` in place, and leave `gradient` as it is.

        `count` numbers the updates from 1. `decay` is false for weights that are exempt from weight decay.
        """
        raise NotImplementedError

    def describe(self) -> dict[str, Scalar]:
        """The class and the hyperparameters, as JSON can hold them."""
        scalars = {name: value for name, value in public_settings(self).items() if isinstance(value, Scalar)}
        return {"class": type(self).__name__, **scalars}

    def __repr__(self) -> str:
        settings = {
            name: repr(value) for name, value in public_settings(self).items() if name != "state_names"
        }
        return call(type(self).__name__, settings)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, plain(value))
