"""Which changes a resumed run refuses, and which it reports."""

import dataclasses
import json
import logging
import os
from collections.abc import Mapping
from typing import Any

from gptmesh.config import Config
from gptmesh.config.keys.data import DataKeys
from gptmesh.config.keys.model import ModelKeys
from gptmesh.config.keys.optimizer import OptimizerKeys
from gptmesh.errors import InputError, option
from gptmesh.objectives import objective_of
from gptmesh.plan.search import PLANNED_KEYS
from gptmesh.runs.checkpoint import Checkpoint
from gptmesh.runs.folder import lies_in
from gptmesh.runs.reference import AS_TYPED
from gptmesh.tokenizer import Tokenizer, load_tokenizer

logger = logging.getLogger(__name__)

# A finished run accepts changes to its length, its devices and the paths of its data.
_MAY_CHANGE = {"train_steps", "train_epochs", "datasets", "tokenizer", "columns", *PLANNED_KEYS}
_DECIDE_THE_WEIGHTS = {
    *(x.name for keys in (ModelKeys, OptimizerKeys, DataKeys) for x in dataclasses.fields(keys)),
    *("seed", "precision", "tf32", "weight_dtype"),
} - {
    *("eval_batch_size", "predict_batch_size", "remove_partial_sequences", "entmax_sampling"),
    "chat_template",  # The same file may have a new path.
}


def _is_the_same_name(checkpoint: Checkpoint, key: str, name: str) -> bool:
    earlier = getattr(checkpoint.config, key), checkpoint.memory.get(AS_TYPED, {}).get(key)
    return name in earlier or os.path.abspath(name) in earlier


def require_same_start(checkpoint: Checkpoint, folder: str, init_from: str | None) -> None:
    if not init_from or _is_the_same_name(checkpoint, "init_from", init_from):
        return
    afresh = "" if lies_in(init_from, folder) else f"add {option('new', True)} or "
    raise InputError(
        f'{checkpoint.folder}: did not start from "init_from" {init_from}. To go on with this run, '
        f"give {folder} in place of the config. To fine-tune that model, {afresh}choose another "
        '"model_path".'
    )


def require_same_run(
    config: Config, checkpoint: Checkpoint, teacher: str | None, own: Tokenizer | None
) -> None:
    """`teacher` is the name as the user gave it, and `own` is the run's tokenizer."""
    before = checkpoint.config
    same_teacher = _is_the_same_name(checkpoint, "teacher", teacher) if teacher else True
    has_reference = any(objective_of(x).reference for x in (before, config))
    if not same_teacher or (has_reference and before.objective != config.objective):
        raise InputError(
            f'{config.model_path}: was trained with another "objective" or "teacher". Set '
            'those again, or start another run with this one as "init_from".'
        )
    # The key applies only to raw text. Another name for the same tokenizer is accepted.
    spec = config.tokenizer
    is_renamed = spec != before.tokenizer and not (config.datasets or config.init_from)
    if is_renamed and own and (spec == "chars" or not load_tokenizer(spec).agrees_with(own)):
        raise InputError(
            f'{config.model_path}: was trained with "tokenizer" {before.tokenizer}, not {spec}. '
            f"Set that again, or start afresh with {option('new', True)}."
        )
    # Checkpoints store LoRA's base weights as rounded, so a lossy type could not be undone.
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


def out_of_patience(config: Config, memory: Mapping[str, Any]) -> str | None:
    """The reason to stop early, if there is one."""
    misses = memory.get("early_stopping", {}).get("misses", 0)
    if config.early_stopping_patience and misses >= config.early_stopping_patience:
        return f"{config.best_metric} has not improved in {misses} evaluations"
    return None


def _changed_keys(config: Config, before: Config) -> list[str]:
    then, now = before.to_dict(), config.to_dict()
    return [key for key in now if now[key] != then[key] and key != "model_path"]


def report_changes(config: Config, before: Config, has_other_data: bool) -> None:
    then, now = before.to_dict(), config.to_dict()
    for key in _changed_keys(config, before):
        logger.info("Changed: %s from %s to %s", key, *map(json.dumps, (then[key], now[key])))
    if has_other_data or _data_order(config) != _data_order(before):
        logger.warning("The data or its order has changed, so some text will repeat or be skipped.")


def refuse_idle_changes(config: Config, before: Config, has_other_data: bool, ending: str) -> None:
    """For a run that takes no more steps. `ending` says why not, and how to go on."""
    changed = [key for key in _changed_keys(config, before) if key not in _MAY_CHANGE]
    wanted = [f'the new "{key}"' for key in changed if key in _DECIDE_THE_WEIGHTS]
    if not wanted and (has_other_data or _data_order(config) != _data_order(before)):
        wanted = ["the new data"]
    if wanted:
        raise InputError(
            f"{config.model_path}: nothing would be trained with {wanted[0]}. {ending} To train "
            f"again from the start, add {option('new', True)}."
        )
    for key in changed:
        logger.warning('"%s" has no effect: the run is over.', key)


def _data_order(config: Config) -> list[Any]:
    """All that decides the rows of each step, apart from the content of the data sets."""
    refs, rows = config.datasets, (config.train_batch_size, config.pack_examples)
    if config.reads_in_order:
        shuffled = config.seed if config.shuffle_input_filenames else None
        return [rows, shuffled, [ref.mode == "chunks" for ref in refs]]
    total = sum(ref.weight for ref in refs)
    shares = [round(ref.weight / total, 12) for ref in refs]
    mixture = "rotation" if config.dataset_mixing == "rotation" and len(refs) > 1 else shares
    return [rows, config.seed, mixture, [(x.mode, x.stitch) for x in refs]]
