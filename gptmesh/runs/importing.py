"""Making a run folder from weights that were trained elsewhere."""

import dataclasses
import logging
from collections.abc import Sequence

from gptmesh import storage
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.config import parse_overrides, write_run_config
from gptmesh.errors import InputError, option
from gptmesh.model.weights import weight_specs, whole
from gptmesh.publishing import publishing, require_empty
from gptmesh.runs.checkpoint import TOKENIZER, Snapshot, write_checkpoint
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.runs.sources import StoredModel, is_ours, open_model

logger = logging.getLogger(__name__)


def import_model(source: str, output: str, resume: bool, overrides: Sequence[str]) -> StoredModel:
    """From a run, a Hugging Face model or PEFT's adapters."""
    require_empty(output)
    if resume or storage.exists(storage.join(source, "checkpoint")):
        raise InputError(
            f"{source}: a GPT-Neo checkpoint needs its config, and only such a checkpoint can be "
            f"resumed. Add {option('config', 'FILE')}, or drop {option('resume', True)}."
        )
    model = open_model(source, overrides, job=ONE_PROCESS).merged()
    return write_run(model, output, resume, () if is_ours(source) else overrides)


def write_run(
    model: StoredModel, output: str, resume: bool, overrides: Sequence[str]
) -> StoredModel:
    """With `resume`, the run keeps the model's optimizer state and step."""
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
    if "model_path" in parse_overrides(overrides):
        logger.warning('"model_path" has no effect: the run is written to %s.', output)
    return model
