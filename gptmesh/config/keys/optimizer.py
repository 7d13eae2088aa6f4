"""The keys of the optimizer and its schedule."""

# ruff: noqa: RUF009  (`key` returns a `dataclasses.field`, not a shared default.)

import dataclasses
from typing import Literal

from gptmesh.config.keys.group import KeyGroup, key
from gptmesh.config.value_types import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    Size,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerKeys(KeyGroup):
    opt_name: Literal["adam"] = key("adam", "The optimizer: AdamW.", "Optimizer")
    lr: NonNegative = key(6e-4, "Peak learning rate.")
    beta1: Fraction = key(0.9, "Decay of the mean of gradients.")
    beta2: Fraction = key(0.95, "Decay of the mean of squared gradients.")
    epsilon: Positive = key(1e-8, "Added to the update's denominator.")
    weight_decay: NonNegative = key(0.0, "Decoupled weight decay; never on gains or biases.")
    gradient_clipping: NonNegative | None = key(
        1.0, "Largest global gradient norm; null or 0 turns clipping off."
    )
    bias_correction: bool = key(True, "Correct Adam's means for their start at zero.")
    max_skipped_steps: Size = key(10, "Non-finite updates in a row that stop the run.")
    ada_epsilon1: Positive = key(1e-30, "Adafactor's first epsilon; no effect with `adam`.")
    ada_epsilon2: Positive = key(1e-3, "Adafactor's second epsilon; no effect with `adam`.")

    train_steps: Count = key(1000, "The step at which training ends.", "Schedule")
    warmup_steps: Count = key(100, "Steps over which the rate rises linearly.")
    lr_decay: Literal["cosine", "linear", "none"] = key(
        "cosine", "How the rate falls to a tenth of `lr`, counted from step 0."
    )
    lr_decay_end: Size | None = key(None, "The step at which decay ends; `train_steps` if null.")

    split_slots: bool = key(
        False, "Split the optimizer's slots over the batch's mesh axis.", "Optimizer memory"
    )
    split_weights: bool = key(False, "Split the weights so too, and gather them a layer at a time.")
    offload: bool = key(False, "Keep weights and slots in host memory, off the compute device.")

    def _check_optimizer(self) -> None:
        pass
