"""Another optimiser, or another learning rate, for some of a model's parameters."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from minitrain import validation
from minitrain.errors import UsageError
from minitrain.nn.hyperparameters import Scalar
from minitrain.nn.layer import Layer
from minitrain.optim.optimizer import Optimizer, Rule


@dataclass(frozen=True)
class Group:
    """The parameters that `pattern` names, or that lie under a layer that it names. A * stands for any text."""

    pattern: str
    optimizer: Optimizer | None = None
    lr_scale: float = 1.0

    def __post_init__(self) -> None:
        validation.require("a Group's pattern", self.pattern, isinstance(self.pattern, str), "a string")
        is_optimizer = isinstance(self.optimizer, Optimizer | None)
        validation.require("a Group's optimizer", self.optimizer, is_optimizer, "an optim.Optimizer")
        object.__setattr__(self, "lr_scale", validation.amount("lr_scale", self.lr_scale))

    def matches(self, name: str) -> bool:
        return fnmatchcase(name, self.pattern) or fnmatchcase(name, f"{self.pattern}.*")


class Grouped(Optimizer):
    """A parameter belongs to the first group that matches it. `default` serves all that name no optimiser."""

    def __init__(self, default: Optimizer, *groups: Group) -> None:
        validation.require("the default", default, isinstance(default, Optimizer), "an optim.Optimizer")
        for group in groups:
            validation.require("each group", group, isinstance(group, Group), "an optim.Group")
        self.default = default
        self.groups = groups

    def rules(self, model: Layer) -> dict[str, Rule]:
        defaults = self.default.rules(model)
        grouped: dict[str, Rule] = {}
        for group in self.groups:
            names = [name for name in defaults if name not in grouped and group.matches(name)]
            if not names:
                raise UsageError(
                    f"the group {group.pattern!r} is empty: it matches no parameter that is trained and in no "
                    f"earlier group. Their names are like {next(iter(defaults))}"
                )
            rules = group.optimizer.rules(model) if group.optimizer else defaults
            for name in names:
                grouped[name] = Rule(rules[name].optimizer, rules[name].lr_scale * group.lr_scale)
        return defaults | grouped

    def describe(self) -> dict[str, Scalar]:
        return {"class": "Grouped", "default": repr(self.default), "list of groups": repr(list(self.groups))}

    def __repr__(self) -> str:
        return f"Grouped({', '.join(map(repr, (self.default, *self.groups)))})"
