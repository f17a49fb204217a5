"""Optimisers, groups of parameters, schedules and loss scaling."""

from minitrain.optim.adam import Adam, AdamW
from minitrain.optim.groups import Group, Grouped
from minitrain.optim.muon import Muon
from minitrain.optim.optimizer import Optimizer
from minitrain.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Group", "Grouped", "Muon", "Optimizer"]
