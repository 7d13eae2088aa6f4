"""The keys that say what is trained on, and in what batches."""

# ruff: noqa: RUF009  (`key` returns a `dataclasses.field`, not a shared default.)

import dataclasses
from typing import Literal

from gptmesh.config.keys.group import KeyGroup, key
from gptmesh.config.value_types import (
    Count,
    Datasets,
    Fraction,
    Name,
    Size,
    Switch,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataKeys(KeyGroup):
    datasets: Datasets = key(
        (),
        "Each a prepared folder, a dataset config's path or name, or "
        "`[name, stitch, mode, weight]`; a mode is `chunks`, `documents_fixed`, "
        "`documents_random` or `slices`.",
        "Data",
    )
    dataset_mixing: Literal["weighted", "rotation"] = key(
        "weighted", "Draw from several data sets by weight, or in a fixed rotation."
    )
    tokenizer: Name = key(
        "bytes", "For `train --data`: `bytes`, `chars`, a `tokenizer.json` or a Hugging Face name."
    )
    eval_fraction: Fraction = key(0.05, "For `train --data`: the share held out for validation.")
    eos_id: Count | None = key(None, "The end-of-text id; the data's if null.")
    padding_id: Count | None = key(None, "An id that is never scored; may exceed the vocabulary.")

    mlm_training: Switch = key(
        False, "Train on masked tokens, with attention both ways.", "Masked-token training"
    )

    train_batch_size: Size = key(16, "Sequences per update, over the whole mesh.", "Batches")
    eval_batch_size: Size = key(16, "Sequences scored at once.")
    predict_batch_size: Size = key(8, "Prompts continued at once.")
    tokens_per_mb_per_replica: Size | None = key(
        None, "Cut each replica's batch into microbatches of this many tokens; whole if null."
    )

    def _check_data(self) -> None:
        pass
