"""`model_fn`, the Estimator that runs it, its hooks, and checkpoints."""
