"""Prepares the files of --data and --eval-data inside the run folder."""

import dataclasses
from collections.abc import Sequence

from gptmesh import storage
from gptmesh.cluster.job import Job
from gptmesh.config import Config, read_json_object
from gptmesh.data import Reading, Recipe, prepare_once
from gptmesh.data.datasets import find_datasets
from gptmesh.data.manifest import MANIFEST, parse_manifest
from gptmesh.data.preparation import discard_prepared
from gptmesh.data.readers.containers import Source
from gptmesh.data.vocabulary import Vocabulary
from gptmesh.errors import InputError, option
from gptmesh.runs.folder import has_datasets, has_own_validation, text_folder, validation_folder
from gptmesh.runs.sources import StoredModel
from gptmesh.tokenizer import Tokenizer


def prepare_run_data(
    job: Job,
    data: Sequence[Source],
    eval_data: Sequence[Source],
    config: Config,
    source: StoredModel | None,
    template: str | None,
    resuming: bool,
) -> None:
    """The chief prepares it, and the others check theirs against the result."""
    folder, own_tokenizer = config.model_path, source.tokenizer if source else None
    recipe = Recipe(Reading.of(config), template, config.new_tokens)

    def prepare(replace: bool) -> None:
        if data:
            fraction = 0.0 if eval_data else config.eval_fraction
            if not replace and (eval_data or has_own_validation(folder)):
                fraction = _share_held_out(config)
            tokenizer = own_tokenizer or config.tokenizer
            prepare_once(data, text_folder(folder), tokenizer, fraction, recipe, replace=replace)
        if eval_data:
            of_data = own_tokenizer or _tokenizer_of_data(config)
            place = validation_folder(folder)
            to_score = dataclasses.replace(recipe, to_score=True)
            prepare_once(eval_data, place, of_data, 0.0, to_score, replace=replace)
        elif replace:  # It is from an attempt with other data.
            discard_prepared(validation_folder(folder))

    job.from_chief("the text", lambda: prepare(replace=not resuming))
    differs = False
    if not job.is_chief:
        try:
            prepare(replace=False)
        except InputError:
            differs = True
    if job.anyone(differs):
        raise InputError(f"the processes differ in their data. Give all the same {option('data')}.")


def _share_held_out(config: Config) -> float:
    """A run that is given --eval-data only on resuming has held a share out, and keeps it out."""
    path = storage.join(text_folder(config.model_path), MANIFEST)
    if not storage.exists(path):
        return 0.0
    return float(parse_manifest(read_json_object(path), path).source["eval_fraction"])


def _tokenizer_of_data(config: Config) -> Tokenizer:
    if not has_datasets(config):
        raise InputError(f'there is no data. Give text with {option("data")}, or set "datasets".')
    if not config.datasets:
        config = config.replace(datasets=[text_folder(config.model_path)])
    datasets = find_datasets(config, need_train=False)
    if tokenizer := Vocabulary(datasets, config.n_vocab, config.eos_id).tokenizer:
        return tokenizer
    raise InputError(
        f"{datasets[0].origin}: names no tokenizer to encode {option('eval_data')}. "
        'Set "tokenizer_path".'
    )
