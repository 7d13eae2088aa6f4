"""All that is settled before training, and which changes a resumed run refuses or reports."""

import dataclasses
import json
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from gptmesh import storage
from gptmesh.cluster.engine import on_xla
from gptmesh.cluster.job import Job
from gptmesh.config import SHAPE_KEYS, Config, ConfigValues, is_run_folder, load_config, resolve
from gptmesh.config.keys.data import RAW_DATA, TEXT_TO_ENCODE, TEXT_TO_SPLIT, DataKeys
from gptmesh.config.keys.mesh import OWN_LAYOUT, OWN_MESH
from gptmesh.config.keys.model import TEXT_DOCUMENTS, ModelKeys
from gptmesh.config.keys.objective import ObjectiveKeys
from gptmesh.config.keys.optimizer import SEVERAL_PROCESSES, OptimizerKeys
from gptmesh.config.loading import keys_without_effect
from gptmesh.config.metric_names import label
from gptmesh.config.schema import Sources
from gptmesh.config.value_types import INT32_MAX
from gptmesh.data import Corpus
from gptmesh.data.datasets import absolute_entry, reads_bare_token_files
from gptmesh.data.prompt_sets import PromptOrder
from gptmesh.data.readers.containers import Source
from gptmesh.errors import InputError, option
from gptmesh.mesh.native import runs_natively
from gptmesh.mesh.precision import for_training
from gptmesh.model.stages import stages_of
from gptmesh.objectives import needs_second_model, objective_of, placed_beside
from gptmesh.plan.mesh_choice import Auto, check_machine, fit_for_training
from gptmesh.plan.search import PLANNED_KEYS
from gptmesh.runs.checkpoint import Checkpoint, Snapshot
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.runs.folder import lies_in
from gptmesh.runs.job import described, matrices_fit_bfloat16, require_same_weights, sources_of_run
from gptmesh.runs.reference import AS_TYPED, open_teacher
from gptmesh.runs.sources import (
    SOURCE_STEP,
    StoredModel,
    initial_snapshot,
    open_model,
    require_same_shape,
)
from gptmesh.tokenizer import Tokenizer, load_tokenizer
from gptmesh.tokenizer.loading import BUILT_IN_TOKENIZERS
from gptmesh.training.run_data import open_run_data
from gptmesh.waiting import waiting

logger = logging.getLogger(__name__)

# A finished run accepts changes to its length, its devices and the paths of its data.
_LENGTHS = "train_steps", "train_epochs", "min_train_steps"
_MAY_CHANGE = {*_LENGTHS, "datasets", "tokenizer", "columns", *PLANNED_KEYS}
_GROUPS = ModelKeys, ObjectiveKeys, OptimizerKeys, DataKeys
_DECIDE_THE_WEIGHTS = {
    *(x.name for keys in _GROUPS for x in dataclasses.fields(keys)),
    *("seed", "precision", "tf32", "weight_dtype", "round_experts"),
} - {
    *("eval_batch_size", "predict_batch_size", "remove_partial_sequences", "entmax_sampling"),
    "chat_template",  # The same file may have a new path.
}


@dataclasses.dataclass(frozen=True)
class Run:
    job: Job
    config: Config
    corpus: Corpus | PromptOrder
    tokenizer: Tokenizer | None
    start: Snapshot
    has_other_data: bool  # Its data differs from that of the checkpoint it resumes from.
    resumed_config: Config | None  # What the checkpoint that it resumes from was trained with.
    notes: Sequence[str]  # Warnings. They wait, so that a refused run prints only its error.
    note_on_tokens: str


@waiting("Setting up the run")
def set_up(
    job: Job,
    given: ConfigValues,
    data: Sequence[Source],
    auto: Auto | None = None,
    eval_data: Sequence[Source] = (),
) -> Run:
    folder, given = given.model_path, given.with_auto_precision()
    earlier = load_config(folder) if is_run_folder(folder) and not given.is_run_folder else None
    source: StoredModel | None
    checkpoint = Checkpoints(folder).to_resume_from(job)
    # An import's checkpoint is at step 0, and is fine-tuned like any other source of weights.
    resumed = checkpoint if checkpoint and checkpoint.step else None
    init_from = given.values.get("init_from", earlier.init_from if earlier else None)
    teacher = given.values.get("teacher")
    if not resumed:
        _require_sources_to_last(folder, init_from, teacher)
    if checkpoint:
        _require_same_start(checkpoint, folder, init_from)
        source = StoredModel.of(checkpoint)
        if init_from:  # Its source may have moved since.
            init_from = checkpoint.config.init_from
    else:
        source = open_model(init_from, job=job) if init_from else None
    keys, notes = {"init_from": init_from}, []
    if data or (earlier and not earlier.datasets and "datasets" not in given.overridden):
        keys["datasets"] = ()
        if given.values.get("datasets"):
            used = "the text that was given" if data else "the text that the run began with"
            notes.append(f'Training on {used}. "datasets" is not used.')
    asked = _asked_config(given.with_values(keys), source, bool(resumed))
    if asked.mesh_shape is not None and auto != "mesh":
        _check_mesh(asked.replace(layout=None) if auto else asked)
    files = {"their numbers of data and validation files": [len(data), len(eval_data)]}
    job.require_same("the config", described(asked) | files)
    require_same_weights(source, job)
    asked = _with_precision(asked, given, job, resumed)

    if resumed:
        _require_same_objective(asked, resumed.config)
    opened = open_run_data(job, asked, source, data, eval_data, resumed)
    config, corpus, tokenizer, grown, note = opened
    if resumed:
        _require_same_run(config, resumed, teacher, tokenizer)
        config = config.replace(teacher=resumed.config.teacher)
    sources = sources_of_run(config) if resumed else _sources(config, grown, tokenizer, job)
    with waiting("Fitting the model to the machine"):
        config = fit_for_training(config.replace(sources=sources), auto)
    if sources.teacher:
        placed_beside(sources.teacher, config)  # Refuses a layout that cannot split the teacher.
    job.require_same("the data", {"their data": corpus.fingerprint} | described(config))

    merged = grown.merged() if grown and not resumed else None
    start = resumed.snapshot() if resumed else initial_snapshot(config, job, merged)
    other_data = start.memory.get("data", corpus.fingerprint) != corpus.fingerprint
    # Unlike the config's paths, the names as they were typed survive renaming the project.
    as_typed = {key: given.values.get(key) for key in ("init_from", "teacher")}
    memory = {AS_TYPED: as_typed, **start.memory, **corpus.memory}
    if source and source.config.lora_rank and not resumed:
        memory[SOURCE_STEP] = source.snapshot.step
    start = dataclasses.replace(start, memory=memory)

    keeps_tokenizer = config.init_from and source and source.tokenizer
    is_met = {
        RAW_DATA: data or eval_data,
        TEXT_TO_SPLIT: data and not eval_data,
        TEXT_TO_ENCODE: not keeps_tokenizer if data else reads_bare_token_files(config),
        TEXT_DOCUMENTS: corpus.has_text,
        SEVERAL_PROCESSES: job.size > 1 or (on_xla() and config.n_devices > 1),
        OWN_MESH: given.values.get("mesh_shape") in (None, config.mesh_shape),
        OWN_LAYOUT: given.values.get("layout") in (None, config.layout),
    }
    notes += keys_without_effect(given, config, [need for need in is_met if not is_met[need]])
    if config.asks_for_samples and config.mlm_training:
        notes.append('No samples are taken: a model with "mlm_training" cannot generate text.')
    elif config.asks_for_samples and not tokenizer:
        notes.append("No samples are taken: the data names no tokenizer.")
    epochs, floor = config.train_epochs, config.min_train_steps
    if epochs and not resumed and (steps := corpus.steps_for(epochs)) < floor:
        logger.info(
            f'"train_epochs" {epochs:g} would end at step {steps:,}, so "min_train_steps" makes it '
            f"{floor:,} steps: about {floor / corpus.steps_for(1):,.0f} epochs."
        )
    before = resumed.config if resumed else None
    return Run(job, config, corpus, tokenizer, start, other_data, before, notes, note)


def _asked_config(given: ConfigValues, source: StoredModel | None, resumes: bool) -> Config:
    """The config before the data and the machine have decided their keys."""
    if source is None:
        return _with_absolute_paths(given.build(), None)
    stored = source.config
    by_default = (
        given.values.get("best_metric", "loss") == "loss" and "best_metric" not in given.chosen
    )
    if given.values.get("objective") == "grpo" and by_default:
        given = given.with_values({"best_metric": "reward"})  # Its validation has no loss.
    if resumes:
        config = resolve(given, vars(stored), "resume")
        require_same_shape(config, stored, config.model_path, resuming=True)
    else:
        config = resolve(given, vars(stored), "fine-tune")
        keys = [key for key in SHAPE_KEYS if key != "n_vocab"]  # New tokens may raise it.
        require_same_shape(config, stored, config.init_from or config.model_path, keys=keys)
    return _with_absolute_paths(config, stored if resumes else None)


def _check_mesh(config: Config) -> None:
    """Refuses what cannot run, before the data is prepared."""
    check_machine(config)
    # The data may not have settled the vocabulary yet. No block depends on it, so any size will do.
    stages_of(config.replace(n_vocab=config.n_vocab or INT32_MAX))


def _with_precision(
    config: Config, given: ConfigValues, job: Job, resumed: Checkpoint | None
) -> Config:
    """A resumed run keeps its precision, and whether `auto` chose that."""
    is_auto, folder, recorded = config.precision == "auto", config.model_path, None
    if is_auto and resumed:
        # The folder's config is newer than the checkpoint's, if a run was killed before it saved.
        before = load_config(folder) if is_run_folder(folder) else resumed.config
        if before.auto_precision:
            recorded = before.precision
        elif "precision" not in given.overridden:  # A config file may have come to say "auto".
            config = config.replace(precision=before.precision)
    # A stored int16 gives way to `auto` where it cannot run. The user's own is refused.
    is_stored = is_auto or "precision" not in given.chosen
    if config.precision == "int16" and is_stored and not runs_natively(config):
        config = config.replace(precision="auto")
    return for_training(config, job, recorded)


def _require_sources_to_last(folder: str, *sources: str | None) -> None:
    """A new run clears these folders, so its sources must not lie in them."""
    for source in filter(None, sources):
        if any(lies_in(source, storage.join(folder, name)) for name in ("best", "reference")):
            raise InputError(
                f'{source}: would be replaced by the run in {folder}. Choose another "model_path".'
            )


def _sources(
    config: Config, start: StoredModel | None, tokenizer: Tokenizer | None, job: Job
) -> Sources:
    def fits_bfloat16(model: StoredModel) -> bool:
        return matrices_fit_bfloat16(model.config, model.snapshot.weights)

    keeps_start = config.lora_rank or (needs_second_model(config) and not config.teacher)
    narrow = bool(start and keeps_start and fits_bfloat16(start.merged()))
    if not config.teacher:
        return Sources(narrow)
    teacher = open_teacher(config, tokenizer, job)
    return Sources(narrow, teacher.config, fits_bfloat16(teacher))


def _absolute(name: str | None, before: str | None = None) -> str | None:
    """A local path made absolute. The run's path from `before` counts even if its file is gone."""
    is_local = name and (os.path.exists(name) or os.path.abspath(name) == before)
    return os.path.abspath(name) if name and is_local else name


def _with_absolute_paths(config: Config, resumed: Config | None) -> Config:
    """Lets the run find its data again from any working folder."""
    datasets = [dataclasses.replace(ref, name=absolute_entry(ref.name)) for ref in config.datasets]
    may_name_a_file = datasets and config.tokenizer not in BUILT_IN_TOKENIZERS
    return config.replace(
        datasets=[ref.to_json() for ref in datasets],
        tokenizer=_absolute(config.tokenizer) if may_name_a_file else config.tokenizer,
        lambada_path=_absolute(config.lambada_path),
        init_from=_absolute(config.init_from),
        chat_template=_absolute(config.chat_template, resumed.chat_template if resumed else None),
        teacher=_absolute(config.teacher, resumed.teacher if resumed else None),
    )


def _is_the_same_name(checkpoint: Checkpoint, key: str, name: str) -> bool:
    earlier = getattr(checkpoint.config, key), checkpoint.memory.get(AS_TYPED, {}).get(key)
    return name in earlier or os.path.abspath(name) in earlier


def _require_same_start(checkpoint: Checkpoint, folder: str, init_from: str | None) -> None:
    if not init_from or _is_the_same_name(checkpoint, "init_from", init_from):
        return
    afresh = "" if lies_in(init_from, folder) else f"add {option('new', True)} or "
    raise InputError(
        f'{checkpoint.folder}: did not start from "init_from" {init_from}. To go on with this run, '
        f"give {folder} in place of the config. To fine-tune that model, {afresh}choose another "
        '"model_path".'
    )


def _require_same_objective(config: Config, before: Config) -> None:
    """Another kind of data, or a second model that the run did not keep, takes a new run."""
    if config.is_on_policy != before.is_on_policy:
        key = "distill_on_policy" if config.objective == before.objective else "objective"
    elif config.objective == "grpo" and needs_second_model(config) > needs_second_model(before):
        key = "grpo_beta"
    else:
        return
    raise InputError(
        f'{config.model_path}: was trained with "{key}" {json.dumps(getattr(before, key))}. Set '
        'that again, or start another run with this one as "init_from".'
    )


def _require_same_run(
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
    if (
        config.lora_rank
        and config.moe_layers
        and config.rounds_weights
        and config.round_experts > before.round_experts
    ):
        raise InputError(
            f'{config.model_path}: was trained with "round_experts" false, and true would round '
            'its base for good. Set that again, or start another run with this one as "init_from".'
        )
    if not config.lora_rank:
        return
    is_retyped = config.weight_dtype != before.weight_dtype
    if is_retyped and config.rounds_weights:
        raise InputError(
            f'{config.model_path}: was trained with "weight_dtype" {before.weight_dtype}, and '
            f"{config.weight_dtype} would round its base for good. Set that again, or start "
            'another run with this one as "init_from".'
        )
    spares_experts = config.moe_layers and config.round_experts < before.round_experts
    if before.rounds_weights and (is_retyped or spares_experts):
        logger.warning("The base stays rounded to %s, as it was saved.", before.weight_dtype)


def out_of_patience(config: Config, memory: Mapping[str, Any]) -> str | None:
    """The reason to stop early, if there is one."""
    misses = memory.get("early_stopping", {}).get("misses", 0)
    if config.early_stopping_patience and misses >= config.early_stopping_patience:
        return f"{label(config.best_metric)} has not improved in {misses} evaluations"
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
    may_change = {*_MAY_CHANGE, "precision"} if config.auto_precision else _MAY_CHANGE
    changed = [key for key in _changed_keys(config, before) if key not in may_change]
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
    if config.is_on_policy:
        return [config.prompts_per_step, config.seed]
    if config.reads_in_order:
        shuffled = config.seed if config.shuffle_input_filenames else None
        return [rows, shuffled, [ref.mode == "chunks" for ref in refs]]
    total = sum(ref.weight for ref in refs)
    shares = [round(ref.weight / total, 12) for ref in refs]
    mixture = "rotation" if config.dataset_mixing == "rotation" and len(refs) > 1 else shares
    return [rows, config.seed, mixture, [(x.mode, x.stitch) for x in refs]]
