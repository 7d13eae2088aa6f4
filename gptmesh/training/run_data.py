"""A run's data and tokenizer: preparing raw files, and giving the model their new tokens."""

import functools
import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gptmesh import storage
from gptmesh.cluster.job import Job
from gptmesh.config import Config, read_json_object
from gptmesh.data import Corpus, Reading, Recipe, prepare_once
from gptmesh.data.datasets import Vocabulary, find_datasets
from gptmesh.data.manifest import MANIFEST, parse_manifest
from gptmesh.data.preparation import discard_prepared
from gptmesh.data.prompt_sets import PromptOrder
from gptmesh.data.readers.containers import Source
from gptmesh.errors import InputError, option
from gptmesh.model.new_rows import output_table, untrained_ids, with_closing_rows
from gptmesh.runs.checkpoint import Checkpoint, Snapshot
from gptmesh.runs.folder import (
    has_own_validation,
    open_run_corpus,
    text_folder,
    validation_folder,
    with_own_text,
)
from gptmesh.runs.job import prepare_in_job
from gptmesh.runs.sources import StoredModel, require_same_shape
from gptmesh.text_files import read_text
from gptmesh.tokenizer import Tokenizer, load_tokenizer
from gptmesh.tokenizer.chat import ChatTemplate, with_chat_template
from gptmesh.tokenizer.new_tokens import marker_ids
from gptmesh.training.run_prompts import (
    keep_validation_prompts,
    open_prompt_order,
    sampling_tokenizer,
)

logger = logging.getLogger(__name__)

_MOST_SHOWN = 8


class RunData(NamedTuple):
    config: Config  # With the keys that the data decides.
    corpus: Corpus | PromptOrder
    tokenizer: Tokenizer | None
    source: StoredModel | None  # With rows for the new tokens.
    note_on_tokens: str


def open_run_data(
    job: Job,
    config: Config,
    source: StoredModel | None,
    data: Sequence[Source],
    eval_data: Sequence[Source],
    resumed: Checkpoint | None,
) -> RunData:
    """Only preparing data adds tokens. A new run adopts them, and a resumed one has them."""
    # A resumed run has its own copy of the template, whose file may be gone.
    path, original = config.chat_template, source
    is_new = not resumed or resumed.config.chat_template != path
    template = read_text(path) if path and is_new else None
    if config.is_on_policy:
        own_tokenizer = sampling_tokenizer(config, source, template)
        order, own_tokenizer = open_prompt_order(
            job, config, own_tokenizer, data, eval_data, bool(resumed)
        )
        settled = config.replace(
            eos_id=own_tokenizer.eos_id if config.eos_id is None else config.eos_id,
            mask_documents=False,
            train_steps=_train_steps(config, order),
        )
        return RunData(settled, order, own_tokenizer, source, "")
    reading = Reading.of(config, new_tokens=config.new_tokens)
    folder, held_out = config.model_path, validation_folder(config.model_path)

    def prepare_text(replace: bool) -> None:
        fraction = 0.0 if eval_data else config.eval_fraction
        if not replace and (eval_data or has_own_validation(folder)):
            fraction = _share_held_out(config)
        encoder = (original and original.tokenizer) or config.tokenizer
        recipe = Recipe(reading, template, adds_tokens=not resumed)
        prepare_once(data, text_folder(folder), encoder, fraction, recipe, replace=replace)
        if replace and not eval_data:  # An earlier attempt may have had some.
            discard_prepared(held_out)

    def prepare_validation(replace: bool) -> None:
        encoder = (source and source.tokenizer) or _tokenizer_of_data(config)
        recipe = Recipe(reading, template, adds_tokens=False, to_score=True)
        prepare_once(eval_data, held_out, encoder, 0.0, recipe, replace=replace)

    if data:
        prepare_in_job(job, prepare_text, bool(resumed))
    if source:
        if own := source.tokenizer:
            own = own if resumed else _with_tokens_of_data(own, config)
            own = own if template is None else with_chat_template(own, template)
            source = source.with_tokenizer(own)
        if original and config.n_vocab == original.config.n_vocab:
            config = config.replace(n_vocab=source.config.n_vocab)
        where = config.init_from or config.model_path
        require_same_shape(config, source.config, where, keys=["n_vocab"])
    if eval_data:
        prepare_in_job(job, prepare_validation, bool(resumed))
    with job.chief_first():
        corpus = open_run_corpus(config)
    corpus.check_data_order(resumed.memory if resumed else {})
    tokenizer = _settle_tokenizer(corpus, source)
    _require_new_tokens(config, tokenizer, bool(resumed))
    trained: set[int] = set()
    restarted: set[int] = set()
    if tokenizer:
        tokenizer = tokenizer if template is None else with_chat_template(tokenizer, template)
        tokenizer = corpus.with_own_template(tokenizer)
        corpus.require_variables(config.chat_template_kwargs.to_json())
    if tokenizer and not resumed:
        in_text = bool(tokenizer.has_chat_template and config.special_tokens_in_text)
        uses_template = corpus.uses_template or in_text
        trained, restarted = _choose_rows(config, tokenizer, original, uses_template)
    inputs = data, eval_data, _share_held_out(config) if data else 0.0, corpus.eval_fingerprint
    keep = functools.partial(keep_validation_prompts, config, tokenizer, *inputs)
    prepare_in_job(job, keep, bool(resumed))
    trains_rows = config.lora_rank and not config.train_embeddings
    settled = config.replace(
        n_vocab=config.n_vocab or corpus.n_vocab,
        eos_id=corpus.eos_id,
        lora_token_ids=[*config.lora_token_ids, *(trained if trains_rows else ())],
        # Left on for examples alone, it would make an export cut their turns apart.
        mask_documents=config.mask_documents and corpus.has_text,
        train_steps=_train_steps(config, corpus),
    )
    note = ""
    if tokenizer and not resumed:
        note = _note_on_tokens(settled, tokenizer, original, restarted)
    if restarted and source and source.tokenizer:
        merged = source.merged()
        weights = with_closing_rows(merged.snapshot.weights, restarted, source.tokenizer.eos_id)
        source = StoredModel(merged.config, merged.tokenizer, Snapshot(weights))
    return RunData(settled, corpus, tokenizer, source, note)


def _train_steps(config: Config, data: Corpus | PromptOrder) -> int:
    if not config.train_epochs:
        return config.train_steps
    return max(data.steps_for(config.train_epochs), config.min_train_steps)


def _share_held_out(config: Config) -> float:
    """A run that is given --eval-data only on resuming has held a share out, and keeps it out."""
    path = storage.join(text_folder(config.model_path), MANIFEST)
    if not storage.exists(path):
        return 0.0
    return float(parse_manifest(read_json_object(path), path).source["eval_fraction"])


def _tokenizer_of_data(config: Config) -> Tokenizer:
    if not (config := with_own_text(config)).datasets:
        raise InputError(f'there is no data. Give text with {option("data")}, or set "datasets".')
    datasets = find_datasets(config, need_train=False)
    if tokenizer := Vocabulary(datasets, config.n_vocab, config.eos_id).tokenizer:
        return tokenizer
    raise InputError(
        f"{datasets[0].origin}: names no tokenizer to encode {option('eval_data')}. "
        'Set "tokenizer_path".'
    )


def _settle_tokenizer(corpus: Corpus, source: StoredModel | None) -> Tokenizer | None:
    own = source.tokenizer if source else None
    try:
        of_data = corpus.tokenizer
    except InputError as error:
        if own is None:
            logger.warning("%s Training goes on, with no samples or bits per byte.", error)
        return own
    if own and of_data and own.fingerprint != of_data.fingerprint:
        if not own.agrees_with(of_data):
            raise _another_tokenizer()
        logger.warning(
            "The data's tokenizer has %d ids and the model's %d, since they differ in their added "
            "tokens. The model's is used.",
            *(of_data.n_vocab, own.n_vocab),
        )
    return own or of_data


def _with_tokens_of_data(own: Tokenizer, config: Config) -> Tokenizer:
    for dataset in find_datasets(with_own_text(config), need_train=False):
        if dataset.manifest and dataset.manifest.n_vocab > own.n_vocab:
            theirs = load_tokenizer(str(dataset.tokenizer), dataset.eos_id)
            if not own.agrees_with(theirs):
                raise _another_tokenizer()
            added = sorted(theirs.added_tokens().items())
            own = own.with_tokens([token for i, token in added if i >= own.n_vocab])
            # The template says which new token closes a turn, and so how its row starts.
            template = theirs.settings.tokenizer_config.get("chat_template")
            if isinstance(template, str) and not own.has_chat_template:
                own = with_chat_template(own, template)
            elif "chat_template" in dataset.manifest.source and not config.chat_template:
                own = with_chat_template(own)
    return own


def _another_tokenizer() -> InputError:
    return InputError(
        "The data was prepared with another tokenizer than the model's. Prepare it with "
        f"the model's tokenizer, or give the text itself with {option('data')}."
    )


def _require_new_tokens(config: Config, tokenizer: Tokenizer | None, resumes: bool) -> None:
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


def _choose_rows(
    config: Config, tokenizer: Tokenizer, source: StoredModel | None, uses_template: bool
) -> tuple[set[int], set[int]]:
    """The ids to train beside adapters, and the closing tokens that were never learned.

    New tokens are trained, and all the template's markers if the model has not learned one.
    """
    ids = _named_ids(config, tokenizer)
    if source is None or (own := source.tokenizer) is None:
        return ids, set()
    ids.update(range(own.n_vocab, tokenizer.n_vocab))
    if not uses_template or not (markers := marker_ids(tokenizer)):
        return ids, set()
    weights, held = source.merged().snapshot.weights, {i for i in markers if i < own.n_vocab}
    # Of the markers, a model predicts only the closing ones, so only their output rows matter.
    closing = held.intersection(ChatTemplate.of(tokenizer).closing_ids)
    twins = untrained_ids(weights, "wte", held, own.eos_id)
    is_tied = (table := output_table(weights)) == "wte"
    restarted = closing & twins if is_tied else untrained_ids(weights, table, closing, own.eos_id)
    of_any_text = {own.bos_id, own.eos_id}
    if unlearned := twins | restarted | (markers - marker_ids(own) - of_any_text):
        ids |= unlearned | (marker_ids(tokenizer, everywhere=True) - of_any_text)
    return ids, restarted


def _note_on_tokens(
    config: Config, tokenizer: Tokenizer, source: StoredModel | None, restarted: set[int]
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
    if restarted:
        parts.append(f"{spelled(restarted)} was never trained, and starts as end-of-text.")
    if config.lora_rank and config.train_embeddings:
        parts.append("The whole token tables are trained beside the adapters.")
    elif config.lora_rank and config.lora_token_ids:
        parts.append(f"Rows trained beside the adapters: {spelled(config.lora_token_ids)}.")
    return " ".join(parts)
