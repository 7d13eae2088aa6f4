"""All that is settled and checked before training: config, data, tokenizer and starting point."""

import contextlib
import dataclasses
import itertools
import json
import logging
import os
from collections.abc import Iterator, Sequence

from gptmesh import storage
from gptmesh.config import (
    SHAPE_KEYS,
    Config,
    ConfigValues,
    is_run_folder,
    load_config,
    write_run_config,
)
from gptmesh.data import Corpus, Tokenizer, open_corpus, prepare_once
from gptmesh.errors import InputError
from gptmesh.estimator.checkpoint import TOKENIZER, Checkpoint, Snapshot
from gptmesh.estimator.checkpoints import Checkpoints
from gptmesh.estimator.lock import locked
from gptmesh.estimator.mesh_choice import check_machine, fit_for_training
from gptmesh.estimator.sources import (
    StoredModel,
    initial_snapshot,
    open_model,
    require_same_shape,
)

logger = logging.getLogger(__name__)

_MESH_KEYS = ("mesh_shape", "layout", "tokens_per_mb_per_replica")
_KEYS_THAT_REORDER_DATA = {"train_batch_size", "seed", "dataset_mixing"}


@dataclasses.dataclass(frozen=True)
class Run:
    config: Config
    corpus: Corpus
    tokenizer: Tokenizer | None
    start: Snapshot

    def write_description(self) -> None:
        folder = self.config.model_path
        write_run_config(folder, self.config)
        if self.tokenizer:
            storage.write_bytes(storage.join(folder, TOKENIZER), self.tokenizer.to_json().encode())


@contextlib.contextmanager
def claimed_folder(folder: str, new: bool) -> Iterator[None]:
    """Holds the run folder's lock. With `new`, first moves what is there aside."""
    if storage.exists(folder) and not storage.is_dir(folder):
        raise InputError(f'{folder}: is a file. Set "model_path" to a folder.')
    _refuse_foreign_folder(folder)
    if new and (is_run_folder(folder) or storage.exists(_data_folder(folder))):
        names = (f"{folder.rstrip('/')}.old-{number}" for number in itertools.count(1))
        aside = next(name for name in names if not storage.exists(name))
        with locked(folder):
            pass  # No other trainer is using it.
        storage.move(folder, aside)
        logger.info("Moved the earlier run to %s.", aside)
    existed = storage.exists(folder)
    with locked(folder):
        try:
            yield
        except InputError:
            if not existed and not is_run_folder(folder):
                storage.remove(folder)  # So that corrected input starts from nothing.
            raise


def set_up(given: ConfigValues, data: Sequence[str], text_key: str) -> Run:
    folder = given.build().model_path
    checkpoint = Checkpoints(folder).latest()
    source = _source_of_weights(given, checkpoint)
    config = _settle_config(given, source, resuming=checkpoint is not None)
    if config.mesh_shape is not None:
        check_machine(config)
    if data:
        chosen = (source.tokenizer if source else None) or config.tokenizer
        prepare_once(data, _data_folder(folder), chosen, config.eval_fraction, text_key=text_key)
        config = config.replace(datasets=())
    corpus = open_run_corpus(config)
    config = config.replace(n_vocab=config.n_vocab or corpus.n_vocab, eos_id=corpus.eos_id)
    config = fit_for_training(config)
    tokenizer = _settle_tokenizer(corpus, source)
    if checkpoint:
        _report_changes(config, corpus, checkpoint)
    start = checkpoint.snapshot() if checkpoint else initial_snapshot(config, source)
    start = dataclasses.replace(start, memory={**start.memory, "data": corpus.fingerprint})
    return Run(config, corpus, tokenizer, start)


def open_run_corpus(config: Config, eval_only: bool = False) -> Corpus:
    """The config's data sets or, without any, the text that was prepared inside the run folder."""
    own = _data_folder(config.model_path)
    if not config.datasets and storage.exists(own):
        config = config.replace(datasets=[own])
    cache = None if eval_only else storage.join(config.model_path, "indexes")
    return open_corpus(config, cache, eval_only)


def has_datasets(config: Config) -> bool:
    return bool(config.datasets) or storage.exists(_data_folder(config.model_path))


def _data_folder(model_path: str) -> str:
    return storage.join(model_path, "data")


def _refuse_foreign_folder(folder: str) -> None:
    if is_run_folder(folder):
        return
    for name in ("config.json", TOKENIZER, "metrics.jsonl", "checkpoint"):
        if storage.exists(storage.join(folder, name)):
            raise InputError(
                f"{folder}: holds a {name} that is not from a gptmesh run. Choose another "
                '"model_path"; `gptmesh import` turns other checkpoints into a run.'
            )


def _source_of_weights(given: ConfigValues, checkpoint: Checkpoint | None) -> StoredModel | None:
    if checkpoint:
        return StoredModel(checkpoint.config, checkpoint.tokenizer(), checkpoint.snapshot())
    init_from = given.values.get("init_from")
    return open_model(init_from).merged() if init_from else None


def _settle_config(given: ConfigValues, source: StoredModel | None, resuming: bool) -> Config:
    if source is None:
        return _with_absolute_paths(given.build())
    inherited = [*SHAPE_KEYS, "eos_id"]
    if resuming:
        inherited += ["init_from", "lora_rank", "lora_alpha"]
        if "mesh_shape" not in given.values:  # The same mesh gives the same bits.
            inherited += _MESH_KEYS
    config = given.build(**{key: getattr(source.config, key) for key in inherited})
    config = config.replace(n_vocab=config.n_vocab or source.config.n_vocab)
    if resuming:
        require_same_shape(config, source.config, config.model_path, may_shorten=False)
    else:
        where = str(config.init_from)
        require_same_shape(config, source.config, where, may_shorten=True, keys=SHAPE_KEYS)
    return _with_absolute_paths(config)


def _with_absolute_paths(config: Config) -> Config:
    """So that the run finds its data again from any working folder."""

    def absolute(name: str | None) -> str | None:
        return os.path.abspath(name) if name and os.path.exists(name) else name

    datasets = [dataclasses.replace(ref, name=str(absolute(ref.name))) for ref in config.datasets]
    return config.replace(
        datasets=[ref.to_json() for ref in datasets],
        lambada_path=absolute(config.lambada_path),
        init_from=absolute(config.init_from),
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
        raise InputError(
            "The data was prepared with another tokenizer than the model's. Prepare it with the "
            "model's tokenizer, or give the text itself with --data."
        )
    return own or of_data


def _report_changes(config: Config, corpus: Corpus, checkpoint: Checkpoint) -> None:
    folder = config.model_path
    before = (load_config(folder) if is_run_folder(folder) else checkpoint.config).to_dict()
    now = config.to_dict()
    changed = [key for key in now if now[key] != before[key] and key != "model_path"]
    for key in changed:
        logger.info("Changed: %s from %s to %s", key, *map(json.dumps, (before[key], now[key])))
    other_data = checkpoint.memory.get("data", corpus.fingerprint) != corpus.fingerprint
    if checkpoint.step and (other_data or _KEYS_THAT_REORDER_DATA.intersection(changed)):
        logger.warning("The data or its order has changed, so some text may repeat or be missed.")
