"""Optimisers, schedules and loss scaling. All are elementwise, so they work on any slice of the weights."""

from minitrain.optim.adam import Adam, AdamW
from minitrain.optim.optimizer import Optimizer
from minitrain.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]
