"""The Trainer, the recipes, checkpoints and the run folder."""
