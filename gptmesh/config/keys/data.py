"""The keys that say what is trained on, and in what batches."""

import dataclasses
import functools
from typing import Annotated, Literal

from gptmesh.config.keys import group
from gptmesh.config.keys.group import EVERY_COMMAND, KeyGroup, Need, other_key
from gptmesh.config.keys.objective import GIVEN_ANSWERS
from gptmesh.config.value_types import (
    Columns,
    Counts,
    Datasets,
    Fraction,
    JsonObject,
    Listed,
    Name,
    OptionalId,
    Share,
    Size,
    Switch,
    TemplateVariables,
    off_means,
)

InputFunction = Annotated[Literal["generic_text", "sequential_input"], off_means("generic_text")]
READING_KEYS = ("columns", "preferred_shape", "special_tokens_in_text")  # They apply to raw rows.


RAW_DATA = Need("raw text or rows, not prepared data", overrides_only=True)
TEXT_TO_SPLIT = Need("raw training data, and no separate validation data", overrides_only=True)
TEXT_TO_ENCODE = Need("raw text, and a model that has no tokenizer yet", overrides_only=True)

key = functools.partial(group.key, used_by="eval predict chat load plan")
_template_key = functools.partial(key, used_by="eval predict chat load export plan")
_reading_key = functools.partial(
    key, needs=RAW_DATA, used_by="eval predict load plan", inherited_on="resume"
)
_mlm_key = functools.partial(key, needs=other_key("mlm_training"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataKeys(KeyGroup):
    datasets: Datasets = key(
        (),
        "Each a prepared folder, a dataset config's path or name, or "
        "`[name, stitch, mode, weight]`; a mode is `chunks`, `documents_fixed`, "
        "`documents_random` or `slices`.",
        "Data",
        used_by="eval plan",
    )
    dataset_mixing: Literal["weighted", "rotation"] = key(
        "weighted",
        "Draw from several data sets by weight, or in a fixed rotation.",
        needs=other_key("input_fn", "generic_text"),
    )
    input_fn: InputFunction = key(
        "generic_text",
        "`generic_text` shuffles the rows and follows each data set's mode and weight. "
        "`sequential_input` reads the records as they are stored, file after file.",
    )
    shuffle_input_filenames: Switch = key(
        True,
        "With `sequential_input`: take the files in an order drawn from `seed`, not by name.",
        needs=other_key("input_fn", "sequential_input"),
    )
    tokenizer: Name = key(
        "bytes",
        "For `train --data`: `bytes`, `chars`, a `tokenizer.json` or a Hugging Face name.",
        needs=TEXT_TO_ENCODE,
        used_by="plan",
    )
    eval_fraction: Fraction = key(
        0.05,
        "For `train --data`: the share held out for validation.",
        needs=TEXT_TO_SPLIT,
        used_by="plan",
    )
    chat_template: Name | None = _template_key(
        None, "A Jinja file, in place of the tokenizer's own template or for one that has none."
    )
    chat_template_kwargs: TemplateVariables = _template_key(
        JsonObject(),
        'Variables for the template, such as `{"enable_thinking": false}`. A row\'s own win.',
        inherited_on="fine-tune",
    )
    new_tokens: Annotated[tuple[str, ...], Listed] = key(
        (),
        "Special tokens to add, beside the markers of `chat_template` that the tokenizer lacks.",
        used_by="plan",
        inherited_on="resume",
    )
    columns: Columns = _reading_key(
        JsonObject(), "Which field of a row holds what, as in `prompt=question,completion=answer`."
    )
    special_tokens_in_text: bool | None = _reading_key(
        None,
        "Whether a special token's spelling in a text is that token. If null it is not, and rows "
        "that hold the chat template's markers are refused.",
        used_by="eval predict load plan",
    )
    preferred_shape: Literal["text", "conversations", "preferences"] | None = _reading_key(
        None,
        "How rows are read that fit several shapes, such as a `prompt` and a `completion`. If "
        "null: as conversations if the model has a chat template, and else as text.",
    )
    pack_examples: Switch = key(
        True,
        "Let examples share a row. If false, a data set with no mode is read as `slices`.",
        needs=GIVEN_ANSWERS,
        used_by="eval plan",
    )
    eos_id: OptionalId = key(
        None,
        "The end-of-text id; the data's if null.",
        used_by=EVERY_COMMAND,
        inherited_on="fine-tune",
    )
    padding_id: OptionalId = key(
        None, "Fills a short row, unscored. If null or outside the vocabulary, `eos_id` does."
    )

    mlm_training: Switch = key(
        False,
        "Train on masked tokens, with attention both ways.",
        "Masked-token training",
        used_by=EVERY_COMMAND,
    )
    mlm_mask_id: OptionalId = _mlm_key(
        None, "The id that hides a token; if null, a new one just past the data's vocabulary."
    )
    mlm_mask_prob: Share = _mlm_key(0.15, "The chance that a token is chosen to be predicted.")
    mlm_same_token_prob: Share = _mlm_key(0.1, "The chance that a chosen token is left as it is.")
    mlm_random_token_prob: Share = _mlm_key(
        0.0, "The chance that a chosen token becomes a random one. The rest become the mask."
    )
    mlm_cls_token_id: OptionalId = _mlm_key(None, "An id to put first in every row.")
    mlm_mask_ignore_ids: Counts = _mlm_key(
        (), "Ids that are never chosen, and never drawn as the random token."
    )

    train_batch_size: Size = key(
        16, "Sequences, or sampled answers, per update, over the whole mesh.", "Batches"
    )
    eval_batch_size: Size = key(16, "Sequences scored at once.", used_by="eval load plan")
    predict_batch_size: Size = key(
        8,
        "Prompts continued at once. The next starts when one ends.",
        used_by="eval predict load plan",
    )
    remove_partial_sequences: Switch = key(
        False, "`predict` prints each continuation without its prompt."
    )
    tokens_per_mb_per_replica: Size | None = key(
        None,
        "Cut each replica's batch into microbatches of this many tokens. If null it stays whole, "
        "but a pipeline cuts it into 8 or more for each stage, and sampled answers go a row at a "
        "time.",
    )

    @property
    def reads_in_order(self) -> bool:
        return self.input_fn == "sequential_input"

    def _check_data(self) -> None:
        if not self.mlm_training:
            return
        if self.mlm_mask_prob == 0:
            self._refuse('"mlm_mask_prob" is 0, which leaves nothing to learn. Try 0.15.')
        if self.mlm_same_token_prob + self.mlm_random_token_prob > 1:
            self._refuse(
                '"mlm_same_token_prob" and "mlm_random_token_prob" are shares of the chosen '
                "tokens, but add up to more than 1. Lower one."
            )
