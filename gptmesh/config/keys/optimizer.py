"""The keys of the optimizer and its schedule."""

# ruff: noqa: RUF009  (`key` returns a `dataclasses.field`, not a shared default.)

import dataclasses
from typing import Annotated, Literal

from pydantic import Field

from gptmesh.config.keys.group import KeyGroup, key
from gptmesh.config.plugins import Choice
from gptmesh.config.value_types import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    Share,
    Size,
    off_means,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerKeys(KeyGroup):
    opt_name: Annotated[str, Choice("optimizer", ("adam", "adafactor", "muon"))] = key(
        "adam",
        "`adam` (AdamW); `adafactor`; `muon`, for block matrices with AdamW for the rest; or a "
        "plug-in's.",
        "Optimizer",
    )
    lr: NonNegative = key(6e-4, "Peak learning rate.")
    beta1: Fraction = key(0.9, "Decay of AdamW's mean of gradients, or Adafactor's of updates.")
    beta2: Fraction = key(0.95, "Decay of AdamW's mean of squared gradients.")
    epsilon: Positive = key(1e-8, "Added to AdamW's denominator.")
    weight_decay: NonNegative = key(0.0, "Decoupled weight decay; never on gains or biases.")
    gradient_clipping: NonNegative | None = key(
        1.0, "Largest global gradient norm; null or 0 turns clipping off."
    )
    bias_correction: bool = key(True, "Correct AdamW's means for their start at zero.")
    max_skipped_steps: Size = key(10, "Non-finite updates in a row that stop the run.")
    ada_epsilon1: Positive = key(1e-30, "Added to Adafactor's squared gradients.")
    ada_epsilon2: Positive = key(1e-3, "Adafactor's floor on a weight's root mean square.")
    muon_lr: NonNegative = key(0.02, "Peak learning rate of Muon's matrices; `lr` is the rest's.")
    muon_momentum: Fraction = key(0.95, "Muon's Nesterov momentum.")
    muon_steps: Annotated[Size, Field(le=100)] = key(5, "Muon's Newton-Schulz steps.")

    train_steps: Count = key(1000, "The step at which training ends.", "Schedule")
    train_epochs: Positive | None = key(
        None, "In place of `train_steps`: how many times the data is gone through."
    )
    warmup_steps: Count = key(100, "Steps over which the rate rises linearly.")
    lr_decay: Annotated[Literal["cosine", "linear", "wsd", "none"], off_means("none")] = key(
        "cosine", "How the rate falls, counted from step 0. `wsd` holds it, then falls in a line."
    )
    lr_decay_end: Size | None = key(None, "The step at which decay ends; `train_steps` if null.")
    lr_decay_share: Share = key(
        0.2, "With `wsd`, the share of the steps over which the rate falls."
    )
    lr_final_share: Share = key(0.1, "The share of the peak rate that is left when decay ends.")

    gradient_combination: Literal["mean", "weighted", "adasum"] = key(
        "mean",
        "How the replicas' gradients become one. All but `mean` depend on the number of replicas.",
        "Combining gradients",
    )
    replica_weights: tuple[NonNegative, ...] | None = key(
        None, "With `weighted`, each replica's part in the average; equal if null."
    )
    replica_clipping: NonNegative | None = key(
        None, "With `weighted` or `adasum`, the largest norm of one replica's gradient."
    )
    reduce_dtype: Literal["float32", "bfloat16"] = key(
        "float32",
        "The type in which gradients travel between processes. `bfloat16` halves their traffic "
        "between processors, and its rounding depends on the layout.",
    )

    split_slots: bool = key(
        False, "Split the optimizer's slots over the batch's mesh axis.", "Optimizer memory"
    )
    split_weights: bool = key(False, "Split the weights so too, and gather them a layer at a time.")
    offload: bool = key(False, "Keep weights and slots in host memory, off the compute device.")

    @property
    def fetches_weights(self) -> bool:
        """Whether weights are brought to where they are used, a layer at a time."""
        return self.split_weights or self.offload

    def _check_optimizer(self) -> None:
        combination = self.gradient_combination
        if self.replica_weights is not None:
            if combination != "weighted":
                self._refuse(
                    '"replica_weights" needs "gradient_combination": "weighted". Set that.'
                )
            if not any(self.replica_weights):
                self._refuse('"replica_weights" has no number above 0. Give one for each replica.')
        if self.replica_clipping and combination == "mean":
            self._refuse(
                '"replica_clipping" needs "gradient_combination": "weighted" or "adasum". Set one, '
                'or clip the mean with "gradient_clipping".'
            )
        if combination != "mean" and self.fetches_weights:
            name = "offload" if self.offload else "split_weights"
            self._refuse(
                f'"{name}" sums the replicas\' gradients a layer at a time, but '
                f'"gradient_combination": "{combination}" needs them apart. Drop one of the two.'
            )
