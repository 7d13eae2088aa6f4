"""The tokens that a run adds to its source's, and the rows that it trains beside its adapters."""

from collections.abc import Iterable
from typing import NamedTuple

from gptmesh.config import Config
from gptmesh.data.datasets import find_datasets
from gptmesh.errors import InputError, option
from gptmesh.model.new_rows import output_table, untrained_ids, with_closing_rows
from gptmesh.runs.checkpoint import Snapshot
from gptmesh.runs.folder import has_datasets, text_folder
from gptmesh.runs.sources import StoredModel
from gptmesh.tokenizer import Tokenizer, load_tokenizer
from gptmesh.tokenizer.chat import ChatTemplate
from gptmesh.tokenizer.new_tokens import marker_ids, with_new_tokens

_MOST_SHOWN = 8


def with_run_tokenizer(
    source: StoredModel, config: Config, template: str | None, has_raw_data: bool, resumes: bool
) -> StoredModel:
    """The source under the run's template. Tokens are added only while no data is encoded yet."""
    if (tokenizer := source.tokenizer) is None:
        return source
    if has_raw_data and not resumes:
        return source.with_tokenizer(with_new_tokens(tokenizer, template, config.new_tokens))
    if not resumes:
        tokenizer = _with_tokens_of_data(tokenizer, config)
    require_new_tokens(config, tokenizer, resumes)
    if template is not None:
        tokenizer = tokenizer.with_chat_template(template)
    return source.with_tokenizer(tokenizer)


def _with_tokens_of_data(own: Tokenizer, config: Config) -> Tokenizer:
    if not config.datasets and has_datasets(config):
        config = config.replace(datasets=[text_folder(config.model_path)])
    for dataset in find_datasets(config, need_train=False):
        if dataset.manifest and dataset.manifest.n_vocab > own.n_vocab:
            theirs = load_tokenizer(str(dataset.tokenizer), dataset.eos_id)
            if not own.agrees_with(theirs):
                raise another_tokenizer()
            added = sorted(theirs.added_tokens().items())
            own = own.with_tokens([token for i, token in added if i >= own.n_vocab])
            template = theirs.settings.tokenizer_config.get("chat_template")
            if isinstance(template, str) and not own.settings.tokenizer_config.get("chat_template"):
                own = own.with_chat_template(template)  # For --eval-data.
    return own


def another_tokenizer() -> InputError:
    return InputError(
        "The data was prepared with another tokenizer than the model's. Prepare it with "
        f"the model's tokenizer, or give the text itself with {option('data')}."
    )


def require_new_tokens(config: Config, tokenizer: Tokenizer | None, resumes: bool) -> None:
    for name in config.new_tokens:
        if tokenizer is None or tokenizer.id_of(name) not in tokenizer.added_tokens():
            fault = (
                'the run began without it. Start another run with this one as "init_from"'
                if resumes
                else "the data was prepared without it. Use `gptmesh prepare --new-tokens`, or "
                f"give the text with {option('data')}"
            )
            raise InputError(f'{config.source}: "new_tokens" holds {name!r}, but {fault}.')


def _named_ids(config: Config, tokenizer: Tokenizer) -> set[int]:
    return {i for i, x in tokenizer.added_tokens().items() if x.content in config.new_tokens}


class Rows(NamedTuple):
    """Of the token tables."""

    trained: set[int]  # Beside adapters.
    restarted: set[int]  # Closing tokens that the source has, and never learned to write.


def choose_rows(
    config: Config, tokenizer: Tokenizer, source: StoredModel | None, uses_template: bool
) -> Rows:
    """Those of new tokens, and of the template's markers if the model has not learned them all."""
    ids = _named_ids(config, tokenizer)
    if source is None or (own := source.tokenizer) is None:
        return Rows(ids, set())
    ids.update(range(own.n_vocab, tokenizer.n_vocab))
    if not uses_template or not (markers := marker_ids(tokenizer)):
        return Rows(ids, set())
    weights, held = source.merged().snapshot.weights, {i for i in markers if i < own.n_vocab}
    # Only a closing token need ever have been predicted.
    closing = held.intersection(ChatTemplate.of(tokenizer).closing_ids)
    twins = untrained_ids(weights, "wte", held, own.eos_id)
    is_tied = (table := output_table(weights)) == "wte"
    restarted = closing & twins if is_tied else untrained_ids(weights, table, closing, own.eos_id)
    of_any_text = {own.bos_id, own.eos_id}
    if unlearned := twins | restarted | (markers - marker_ids(own) - of_any_text):
        ids |= unlearned | (marker_ids(tokenizer, everywhere=True) - of_any_text)
    return Rows(ids, restarted)


def with_restarted_rows(source: StoredModel, ids: set[int]) -> StoredModel:
    if not ids or source.tokenizer is None:
        return source
    merged = source.merged()
    weights = with_closing_rows(merged.snapshot.weights, ids, source.tokenizer.eos_id)
    return StoredModel(merged.config, merged.tokenizer, Snapshot(weights))


def note_on_tokens(
    config: Config, tokenizer: Tokenizer, source: StoredModel | None, rows: Rows
) -> str:
    def spelled(ids: Iterable[int]) -> str:
        words = [tokenizer.decode([i]) or f"id {i}" for i in sorted(ids)]
        shown = " ".join(x if x.isprintable() else ascii(x) for x in words[:_MOST_SHOWN])
        return shown + (f" and {len(words) - _MOST_SHOWN:,} more" if words[_MOST_SHOWN:] else "")

    parts = []
    if source and source.tokenizer:
        new = set(range(source.tokenizer.n_vocab, tokenizer.n_vocab))
    else:  # A model that starts from nothing knows none.
        new = _named_ids(config, tokenizer)
        new |= marker_ids(tokenizer) - {tokenizer.eos_id} if config.chat_template else set()
    if new:
        parts.append(f"New tokens: {spelled(new)}.")
    if rows.restarted:
        parts.append(f"{spelled(rows.restarted)} was never trained, and starts as end-of-text.")
    if config.lora_rank and config.train_embeddings:
        parts.append("The whole token tables are trained beside the adapters.")
    elif config.lora_rank and config.lora_token_ids:
        parts.append(f"Rows trained beside the adapters: {spelled(config.lora_token_ids)}.")
    return " ".join(parts)
