"""Evaluating a run or a model: on its validation sets, on files, and as checkpoints appear."""
