"""The Engine, which runs the techniques of `parallel` on a model. Read engine.py, then building.py."""
