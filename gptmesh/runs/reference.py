"""A run's copy of its objective's second model, so that it resumes whatever becomes of the source.

Each checkpoint records a digest of those weights. If the copy is gone, only a source that has the
same digest stands in for it.
"""

import contextlib
from typing import NamedTuple

from gptmesh import ownership
from gptmesh.cluster.job import ONE_PROCESS, Job
from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.model.new_rows import GrownWeights
from gptmesh.model.weights import Weights, checksum, read_in_bands, weight_shapes, without_adapters
from gptmesh.objectives import needs_second_model, placed_beside
from gptmesh.runs.checkpoint import Checkpoint, DamagedCheckpoint, Snapshot, write_checkpoint
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.runs.sources import StoredModel, initial_snapshot, open_model
from gptmesh.tokenizer import Tokenizer
from gptmesh.waiting import waiting

DIGEST, AS_TYPED = "reference_crc32", "named_as"  # In a checkpoint's memory.


class Reference(NamedTuple):
    config: Config  # On the run's mesh.
    weights: Weights  # Its tables are cut or padded to the run's vocabulary.
    n_ids: int  # How many of the run's ids it has.
    stored: StoredModel


def kept_reference(model_path: str) -> Checkpoints:
    return Checkpoints(model_path, "reference")


def open_teacher(config: Config, tokenizer: Tokenizer | None, job: Job) -> StoredModel:
    """Refuses, before anything is written, one that could not teach this model."""
    assert config.teacher
    teacher = open_model(config.teacher, job=job)
    if tokenizer and teacher.tokenizer and not _has_same_ids(teacher.tokenizer, tokenizer):
        raise InputError(
            f'{config.source}: the "teacher", {config.teacher}, has another tokenizer. Choose '
            "one with the model's, or train with the teacher's."
        )
    return teacher.merged()


def _has_same_ids(theirs: Tokenizer, ours: Tokenizer) -> bool:
    """A chat model may end texts with another token than its base, and may have added some."""
    fewer, more = sorted((theirs, ours), key=lambda tokenizer: tokenizer.n_vocab)
    try:
        return Tokenizer.from_json(more.to_json(), fewer.eos_id).agrees_with(fewer)
    except InputError:  # It lacks that id.
        return False


def keep_reference(config: Config, start: Snapshot) -> None:
    """Copies the second model into the run folder, unless it is there. One process does this."""
    kept = kept_reference(config.model_path)
    if not needs_second_model(config):
        if not start.step:  # It may be from an attempt with other settings.
            ownership.remove(kept.folder, ownership.CHECKPOINTS)
        return
    if start.step and kept.is_finished(0):
        copy = Checkpoint(kept.path(0))
        recorded = start.memory.get(DIGEST)  # An earlier version recorded none.
        if recorded and recorded != digest_of(StoredModel(copy.config, None, copy.snapshot())):
            raise InputError(
                f"{kept.folder}: is not the model that this run began with. Restore the run's "
                "own, or delete it if its source is unchanged."
            )
        return
    model = _from_source(config, start, ONE_PROCESS)
    pieces = read_in_bands(model.snapshot.weights, weight_shapes(model.config))
    ownership.make_room(kept.folder, ownership.CHECKPOINTS)
    with waiting("Copying the reference model"):
        write_checkpoint(kept.path(0), pieces, config=model.config, tokenizer=model.tokenizer)


def open_reference(
    config: Config, start: Snapshot | None, job: Job, tokenizer: Tokenizer | None = None
) -> Reference:
    kept = kept_reference(config.model_path)
    if kept.is_finished(0):
        model = StoredModel.of(kept.open(0, job, weights_only=True))
    else:
        model = _from_source(config, start, job)
    assert config.n_vocab is not None and model.config.n_vocab is not None
    weights = GrownWeights(model.snapshot.weights, config.n_vocab, {})
    n_ids = min(config.n_vocab, model.config.n_vocab)
    if tokenizer and model.tokenizer and model.tokenizer.n_vocab < tokenizer.n_vocab:
        n_ids = min(n_ids, model.tokenizer.n_vocab)  # Its spare rows are not the new tokens'.
    return Reference(placed_beside(model.config, config), weights, n_ids, model)


@waiting("Identifying the reference model")
def digest_of(model: StoredModel) -> int:
    return checksum(model.snapshot.weights, weight_shapes(model.config))


def _from_source(config: Config, start: Snapshot | None, job: Job) -> StoredModel:
    plain = without_adapters(config)
    if start and not start.step and not config.teacher:
        return StoredModel(plain, None, start)
    is_new = start is not None and not start.step
    latest = None if is_new else Checkpoints(config.model_path).latest(job, weights_only=True)
    if not config.teacher and latest and (latest.config.lora_rank or not latest.step):
        # A run that was loaded has its adapters merged, but its checkpoints have the base apart.
        return StoredModel(plain, None, latest.snapshot())
    if not latest or not latest.step:
        return _named_model(plain, None, job)
    # After the project's folder is renamed, only the name as it was typed leads to the source.
    key = "teacher" if config.teacher else "init_from"
    own = getattr(config, key)
    for name in dict.fromkeys([own, latest.memory.get(AS_TYPED, {}).get(key) or own]):
        with contextlib.suppress(InputError):  # The source may be gone too.
            model = _named_model(plain.replace(**{key: name}), latest.tokenizer(), job)
            if DIGEST in latest.memory and digest_of(model) == latest.memory[DIGEST]:
                return model
    source = config.teacher or config.init_from or "the run's start"
    raise InputError(
        f"{kept_reference(config.model_path).folder}: is missing, and nothing shows that {source} "
        'is still the same model. Restore it from a copy, or start another run with "init_from".'
    )


def _named_model(config: Config, tokenizer: Tokenizer | None, job: Job) -> StoredModel:
    """The teacher, or else the weights that the run started from."""
    if config.teacher:
        return open_model(config.teacher, job=job).merged()
    try:  # An import has them as its step 0.
        source = StoredModel.of(Checkpoint(Checkpoints(config.model_path).path(0)))
    except DamagedCheckpoint:
        if not config.init_from:
            return StoredModel(config, None, initial_snapshot(config, job))
        source = open_model(config.init_from, job=job).merged()
    source = source.with_tokenizer(tokenizer) if tokenizer else source
    return StoredModel(config, None, initial_snapshot(config, job, source))
