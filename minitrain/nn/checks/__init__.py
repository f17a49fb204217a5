"""Checks of layers and losses: their gradients, their inputs, and the rules that every layer must keep."""
