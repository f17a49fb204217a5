"""The recipes, written natively in each framework and data-parallel on two replicas.

This package is copied out and run by the framework's own interpreter, so it imports nothing of minitrain.
Each script spells out its recipe's layers and hyperparameters itself, so those are checked too.
"""
