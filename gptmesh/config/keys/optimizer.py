"""The keys of the optimizer and its schedule."""

import dataclasses
import functools
from typing import Annotated, Literal

from pydantic import Field

from gptmesh.config.keys import group
from gptmesh.config.keys.group import KeyGroup, Need, other_key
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

key = functools.partial(group.key, used_by="plan")
_rate_key = functools.partial(key, used_by="")
_memory_key = functools.partial(key, used_by="eval predict chat load keras_layer plan")

_BUILT_IN = other_key("opt_name", "adam", "adafactor", "muon")
_ADAMW = other_key("opt_name", "adam", "muon")
_ADAFACTOR = other_key("opt_name", "adafactor")
_MUON = other_key("opt_name", "muon")
_DECAY = Need('an "lr_decay"', lambda c: c.lr_decay != "none")
_NO_EPOCHS = Need('no "train_epochs", which stands in its place', lambda c: not c.train_epochs)
SEVERAL_PROCESSES = Need("several processes, or several accelerators")


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerKeys(KeyGroup):
    opt_name: Annotated[str, Choice("optimizer", ("adam", "adafactor", "muon"))] = key(
        "adam",
        "`adam` (AdamW); `adafactor`; `muon`, for block matrices with AdamW for the rest; or a "
        "plug-in's.",
        "Optimizer",
    )
    lr: NonNegative = _rate_key(6e-4, "Peak learning rate.")
    beta1: Fraction = key(
        0.9, "Decay of AdamW's mean of gradients, or Adafactor's of updates.", needs=_BUILT_IN
    )
    beta2: Fraction = _rate_key(0.95, "Decay of AdamW's mean of squared gradients.", needs=_ADAMW)
    epsilon: Positive = _rate_key(1e-8, "Added to AdamW's denominator.", needs=_ADAMW)
    weight_decay: NonNegative = _rate_key(0.0, "Decoupled weight decay; never on gains or biases.")
    gradient_clipping: NonNegative | None = key(
        1.0, "Largest global gradient norm; null or 0 turns clipping off."
    )
    bias_correction: bool = key(
        True, "Correct AdamW's means for their start at zero.", needs=_ADAMW
    )
    max_skipped_steps: Size = key(10, "Non-finite updates in a row that stop the run.")
    ada_epsilon1: Positive = key(1e-30, "Added to Adafactor's squared gradients.", needs=_ADAFACTOR)
    ada_epsilon2: Positive = key(
        1e-3, "Adafactor's floor on a weight's root mean square.", needs=_ADAFACTOR
    )
    muon_lr: NonNegative = _rate_key(
        0.02, "Peak learning rate of Muon's matrices; `lr` is the rest's.", needs=_MUON
    )
    muon_momentum: Fraction = key(0.95, "Muon's Nesterov momentum.", needs=_MUON)
    muon_steps: Annotated[Size, Field(le=100)] = key(5, "Muon's Newton-Schulz steps.", needs=_MUON)

    train_steps: Count = key(1000, "The step at which training ends.", "Schedule", needs=_NO_EPOCHS)
    train_epochs: Positive | None = key(
        None, "In place of `train_steps`: how many times the data is gone through."
    )
    min_train_steps: Count = key(
        0,
        "The fewest steps that `train_epochs` may come to, so that little data still gets enough "
        "updates. Overriding `train_epochs` or `train_steps` drops the file's value.",
        needs=other_key("train_epochs"),
    )
    warmup_steps: Count = _rate_key(100, "Steps over which the rate rises linearly.")
    lr_decay: Annotated[Literal["cosine", "linear", "wsd", "none"], off_means("none")] = _rate_key(
        "cosine", "How the rate falls, counted from step 0. `wsd` holds it, then falls in a line."
    )
    lr_decay_end: Size | None = key(
        None, "The step at which decay ends; `train_steps` if null.", needs=_DECAY
    )
    lr_decay_share: Share = key(
        0.2,
        "With `wsd`, the share of the steps over which the rate falls.",
        needs=other_key("lr_decay", "wsd"),
    )
    lr_final_share: Share = key(
        0.1, "The share of the peak rate that is left when decay ends.", needs=_DECAY
    )

    gradient_combination: Literal["mean", "weighted", "adasum"] = key(
        "mean",
        "How the replicas' gradients become one. All but `mean` depend on the number of replicas.",
        "Combining gradients",
    )
    replica_weights: tuple[NonNegative, ...] | None = key(
        None,
        "With `weighted`, each replica's part in the average; equal if null.",
        needs=other_key("gradient_combination", "weighted", refuses=True),
    )
    replica_clipping: NonNegative | None = key(
        None,
        "With `weighted` or `adasum`, the largest norm of one replica's gradient.",
        needs=other_key("gradient_combination", "weighted", "adasum", refuses=True),
    )
    reduce_dtype: Literal["float32", "bfloat16"] = key(
        "float32",
        "The type in which gradients travel between processes or accelerators. `bfloat16` halves "
        "their traffic, and its rounding depends on the layout.",
        needs=SEVERAL_PROCESSES,
    )

    split_slots: bool = key(
        False, "Split the optimizer's slots over the batch's mesh axis.", "Optimizer memory"
    )
    split_weights: bool = _memory_key(
        False, "Split the weights so too, and gather them a layer at a time."
    )
    offload: bool = _memory_key(
        False, "Keep weights and slots off the compute device. Not on the `xla` engine."
    )

    @property
    def fetches_weights(self) -> bool:
        """Whether each layer's weights are gathered or copied to the device just before use."""
        return self.split_weights or self.offload

    def _check_optimizer(self) -> None:
        combination = self.gradient_combination
        if self.replica_weights is not None and not any(self.replica_weights):
            self._refuse('"replica_weights" has no number above 0. Give one for each replica.')
        if combination != "mean" and self.fetches_weights:
            name = "offload" if self.offload else "split_weights"
            self._refuse(
                f'"{name}" sums the replicas\' gradients a layer at a time, but '
                f'"gradient_combination": "{combination}" needs them apart. Drop one of the two.'
            )
