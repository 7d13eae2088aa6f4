"""What the model computes, as functions of tensors: `train_step`, `score`, `prefill`, `decode`."""
