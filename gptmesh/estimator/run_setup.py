"""All that is settled and checked before training: config, data, tokenizer and starting point."""

import dataclasses
import json
import logging
import os
from collections.abc import Sequence

from gptmesh import storage
from gptmesh.config import (
    ADAPTER_KEYS,
    SHAPE_KEYS,
    Config,
    ConfigValues,
    is_run_folder,
    load_config,
    write_run_config,
)
from gptmesh.data import Corpus, Tokenizer, load_tokenizer, prepare_once
from gptmesh.errors import InputError
from gptmesh.estimator.job import described, has_devices_for
from gptmesh.estimator.mesh_choice import Auto, check_machine, fit_for_training
from gptmesh.estimator.run_files.checkpoint import TOKENIZER, Checkpoint, Snapshot
from gptmesh.estimator.run_files.checkpoints import Checkpoints
from gptmesh.estimator.run_files.folder import open_run_corpus, text_folder
from gptmesh.estimator.sources import (
    StoredModel,
    initial_snapshot,
    open_model,
    require_same_shape,
)
from gptmesh.mesh.processes import peers
from gptmesh.plan.search import PLANNED_KEYS
from gptmesh.waiting import waiting

logger = logging.getLogger(__name__)

_KEYS_THAT_REORDER_DATA = {
    "train_batch_size",
    "seed",
    "dataset_mixing",
    "input_fn",
    "shuffle_input_filenames",
}


@dataclasses.dataclass(frozen=True)
class Run:
    config: Config
    corpus: Corpus
    tokenizer: Tokenizer | None
    start: Snapshot

    def write_description(self) -> None:
        """The chief writes it, and the others must see it."""
        peers.from_chief("the description", self._write_description)
        if peers.anyone(not is_run_folder(self.config.model_path)):
            raise InputError(
                f"{self.config.model_path}: is not the same folder in every process. "
                'Set "model_path" to a folder that all the machines share.'
            )

    def _write_description(self) -> None:
        folder = self.config.model_path
        write_run_config(folder, self.config)
        if not self.start.step:  # It may be from an attempt with other settings.
            storage.remove(Checkpoints(folder, "best").folder)
        if self.tokenizer:
            self.tokenizer.save(storage.join(folder, TOKENIZER))


@waiting("Setting up the run")
def set_up(
    given: ConfigValues, data: Sequence[str], text_key: str, auto: Auto | None = None
) -> Run:
    folder = given.model_path
    earlier = load_config(folder) if is_run_folder(folder) and not given.is_run_folder else None
    checkpoint = Checkpoints(folder).to_resume_from()
    # An import's checkpoint is at step 0, and is fine-tuned like any other source of weights.
    resumed = checkpoint if checkpoint and checkpoint.step else None
    init_from = given.values.get("init_from", earlier.init_from if earlier else None)
    source = _source_of_weights(checkpoint, init_from)
    if checkpoint and init_from:  # Its source may have moved since.
        init_from = checkpoint.config.init_from
    config = _settle_config(given, source, init_from, resuming=resumed is not None)
    if config.mesh_shape is not None and auto != "mesh":
        check_machine(config)
    if data or (earlier and not earlier.datasets and "datasets" not in given.overridden):
        config = config.replace(datasets=())
    peers.require_same("the config", described(config) | {"the number of --data files": len(data)})
    if data:
        with waiting("Checking the text" if resumed else "Preparing the text"):
            _prepare_text(data, text_key, config, source, resuming=resumed is not None)
    with peers.chief_first():
        corpus = open_run_corpus(config)
    config = config.replace(n_vocab=config.n_vocab or corpus.n_vocab, eos_id=corpus.eos_id)
    with waiting("Fitting the model to the machine"):
        config = fit_for_training(config, auto)
    tokenizer = _settle_tokenizer(corpus, source)
    peers.require_same("the data", {"their data": corpus.fingerprint} | described(config))
    if resumed:
        _require_same_tokenizer(config, resumed.config, tokenizer)
        _protect_frozen_base(config, resumed.config)
        _report_changes(config, corpus, resumed)
    start = resumed.snapshot() if resumed else initial_snapshot(config, source and source.merged())
    start = dataclasses.replace(start, memory={**start.memory, "data": corpus.fingerprint})
    return Run(config, corpus, tokenizer, start)


def _source_of_weights(checkpoint: Checkpoint | None, init_from: str | None) -> StoredModel | None:
    if checkpoint is None:
        return open_model(init_from) if init_from else None
    if init_from and checkpoint.config.init_from not in (init_from, os.path.abspath(init_from)):
        raise InputError(
            f'{checkpoint.folder}: did not start from "init_from" {init_from}. To fine-tune that '
            'model, add --new or choose another "model_path".'
        )
    return StoredModel(checkpoint.config, checkpoint.tokenizer(), checkpoint.snapshot())


def _settle_config(
    given: ConfigValues, source: StoredModel | None, init_from: str | None, resuming: bool
) -> Config:
    if source is None:
        return _with_absolute_paths(given.build())
    inherited = [*SHAPE_KEYS, "eos_id"]
    if resuming:
        inherited += ADAPTER_KEYS
        if "mesh_shape" not in given.values and has_devices_for(source.config):
            inherited += PLANNED_KEYS  # The same mesh gives the same bits.
    config = given.build(**{key: getattr(source.config, key) for key in inherited})
    config = config.replace(n_vocab=config.n_vocab or source.config.n_vocab, init_from=init_from)
    if resuming:
        require_same_shape(config, source.config, config.model_path, may_shorten=False)
    else:
        where = init_from or config.model_path
        require_same_shape(config, source.config, where, may_shorten=True, keys=SHAPE_KEYS)
    return _with_absolute_paths(config)


def _prepare_text(
    data: Sequence[str], text_key: str, config: Config, source: StoredModel | None, resuming: bool
) -> None:
    """The chief prepares it, and the others check theirs against the result."""
    tokenizer = (source.tokenizer if source else None) or config.tokenizer

    def prepare(replace: bool) -> None:
        folder, fraction = text_folder(config.model_path), config.eval_fraction
        prepare_once(data, folder, tokenizer, fraction, text_key=text_key, replace=replace)

    peers.from_chief("the text", lambda: prepare(replace=not resuming))
    differs = False
    if not peers.is_chief():
        try:
            prepare(replace=False)
        except InputError:
            differs = True
    if peers.anyone(differs):
        raise InputError("the processes differ in their data. Give all the same --data files.")


def _absolute(name: str | None) -> str | None:
    return os.path.abspath(name) if name and os.path.exists(name) else name


def _with_absolute_paths(config: Config) -> Config:
    """So that the run finds its data again from any working folder."""
    datasets = [dataclasses.replace(ref, name=str(_absolute(ref.name))) for ref in config.datasets]
    return config.replace(
        datasets=[ref.to_json() for ref in datasets],
        lambada_path=_absolute(config.lambada_path),
        init_from=_absolute(config.init_from),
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


def _require_same_tokenizer(config: Config, before: Config, own: Tokenizer | None) -> None:
    """The key counts only for raw text, and may give another name for the same tokenizer."""
    spec = config.tokenizer
    if config.datasets or config.init_from or own is None or spec == before.tokenizer:
        return
    if spec == "chars" or load_tokenizer(spec).fingerprint != own.fingerprint:
        raise InputError(
            f'{config.model_path}: was trained with "tokenizer" {before.tokenizer}, not {spec}. '
            "Set that again, or start afresh with --new."
        )


def _protect_frozen_base(config: Config, before: Config) -> None:
    """Checkpoints hold the base as it is rounded, and the older ones are pruned."""
    if not config.lora_rank or config.weight_dtype == before.weight_dtype:
        return
    if config.rounds_weights:
        raise InputError(
            f'{config.model_path}: was trained with "weight_dtype" {before.weight_dtype}, and '
            f"{config.weight_dtype} would round its base for good. Set that again, or start "
            'another run with this one as "init_from".'
        )
    if before.rounds_weights:
        logger.warning("The base stays rounded to %s, as it was saved.", before.weight_dtype)


def _report_changes(config: Config, corpus: Corpus, checkpoint: Checkpoint) -> None:
    before, now = checkpoint.config.to_dict(), config.to_dict()
    changed = [key for key in now if now[key] != before[key] and key != "model_path"]
    for key in changed:
        logger.info("Changed: %s from %s to %s", key, *map(json.dumps, (before[key], now[key])))
    other_data = checkpoint.memory.get("data", corpus.fingerprint) != corpus.fingerprint
    if other_data or _KEYS_THAT_REORDER_DATA.intersection(changed):
        logger.warning("The data or its order has changed, so some text may repeat or be missed.")
