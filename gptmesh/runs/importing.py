"""Making a run folder from weights that were trained elsewhere."""

import dataclasses
import logging
from collections.abc import Sequence

from gptmesh import storage
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.config import Config, parse_overrides, read_config_values, write_run_config
from gptmesh.config.loading import NEO_DEFAULTS
from gptmesh.data.datasets import find_dataset, find_description
from gptmesh.errors import InputError, option, setting
from gptmesh.model.weights import weight_specs, whole
from gptmesh.publishing import publishing, require_empty
from gptmesh.runs.checkpoint import TOKENIZER, Snapshot, write_checkpoint
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.runs.sources import StoredModel, is_ours, open_model
from gptmesh.tokenizer import Tokenizer, load_tokenizer
from gptmesh.waiting import waiting

logger = logging.getLogger(__name__)

_GPT2_VOCABULARIES = range(50257, 50305)  # As it is, or padded to a multiple of 128.


def import_model(
    source: str,
    output: str,
    config_file: str | None = None,
    resume: bool | None = False,
    overrides: Sequence[str] = (),
) -> StoredModel:
    """With `config_file`, the source is a GPT-Neo checkpoint; `resume` keeps its slots and step.

    If `resume` is None, they are kept if it has slots.
    """
    require_empty(output)
    flag = option("resume", True)
    if config_file:
        model = _open_gpt_neo(source, config_file, overrides)
        has_slots = "wte/adam_m" in model.snapshot.weights.shapes
        if resume and not has_slots:
            raise InputError(f"{source}: has no optimizer slots to resume with. Drop {flag}.")
        resume = has_slots if resume is None else resume
    elif resume or storage.exists(storage.join(source, "checkpoint")):
        raise InputError(
            f"{source}: a GPT-Neo checkpoint needs its config, and only such a checkpoint can be "
            f"resumed. Add {option('config', 'FILE')}, or drop {flag}."
        )
    else:
        model = open_model(source, overrides, job=ONE_PROCESS).merged()
    if not resume:
        model = dataclasses.replace(model, snapshot=Snapshot(model.snapshot.weights))
    config, weights = model.config.replace(model_path=output), model.snapshot.weights
    shapes = {name: spec.shape for name, spec in weight_specs(config).items()}
    regions = {name: whole(shape) for name, shape in (weights.shapes if resume else shapes).items()}
    with publishing(output, last="config.json") as draft:
        write_checkpoint(
            Checkpoints(draft).path(model.snapshot.step),
            ((name, region, weights.read(name, region)) for name, region in regions.items()),
            step=model.snapshot.step,
            config=config,
            tokenizer=model.tokenizer,
            memory={},
        )
        if model.tokenizer:
            model.tokenizer.save(storage.join(draft, TOKENIZER))
        write_run_config(draft, config)
    if "model_path" in parse_overrides(overrides) and (config_file or not is_ours(source)):
        logger.warning('"model_path" has no effect: the run is written to %s.', output)
    return model


def _open_gpt_neo(source: str, config_file: str, overrides: Sequence[str]) -> StoredModel:
    from gptmesh.interop.neo_import import open_neo_checkpoint

    given = read_config_values(config_file, overrides)
    config = given.build(**NEO_DEFAULTS)
    with waiting(f"Opening {source}"):
        checkpoint = open_neo_checkpoint(source, config)
    shapes = checkpoint.weights.shapes
    tokenizer = _gpt_neo_tokenizer(config, "tokenizer" in given.values, shapes["wte"][0])
    if tokenizer.n_vocab > shapes["wte"][0]:
        raise InputError(
            f"{config_file}: its tokenizer has {tokenizer.n_vocab} ids, but the model only "
            f"{shapes['wte'][0]}. Name the model's own with {setting('tokenizer', 'FILE')}."
        )
    config = config.replace(n_vocab=shapes["wte"][0], eos_id=tokenizer.eos_id)
    return StoredModel(config, tokenizer, Snapshot(checkpoint.weights, checkpoint.step))


def _gpt_neo_tokenizer(config: Config, named: bool, n_vocab: int) -> Tokenizer:
    """The one named by `tokenizer` or by the first dataset config, else GPT-2's if that fits."""
    if named:
        return load_tokenizer(config.tokenizer, config.eos_id)
    reason = f"{config.source}: names no tokenizer."
    for ref in config.datasets[:1]:
        try:
            find_description(ref.name, config.config_dir)
        except InputError as error:  # EleutherAI's checkpoints come without theirs.
            reason = str(error)
            break
        if (dataset := find_dataset(ref.name, config.config_dir, need_train=False)).tokenizer:
            return load_tokenizer(dataset.tokenizer, dataset.eos_id)
    if n_vocab not in _GPT2_VOCABULARIES:
        raise InputError(
            f"{reason} The model's {n_vocab:,} ids are not GPT-2's, so name its tokenizer with "
            f"{setting('tokenizer', 'FILE')}."
        )
    logger.warning(
        "%s Using GPT-2's tokenizer; %s names another.", reason, setting("tokenizer", "FILE")
    )
    return load_tokenizer("openai-community/gpt2")
