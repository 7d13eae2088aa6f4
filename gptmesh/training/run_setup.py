"""All that is settled and checked before training: config, data, tokenizer and starting point."""

import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence

from gptmesh import ownership, storage
from gptmesh.cluster.job import Job
from gptmesh.config import (
    ADAPTER_KEYS,
    SHAPE_KEYS,
    Config,
    ConfigValues,
    is_run_folder,
    load_config,
    write_run_config,
)
from gptmesh.config.keys.data import READING_KEYS
from gptmesh.config.schema import Sources
from gptmesh.config.unused import keys_without_effect
from gptmesh.data import Corpus, order_of
from gptmesh.data.datasets import absolute_entry, reads_bare_token_files
from gptmesh.data.readers.containers import Source
from gptmesh.errors import InputError
from gptmesh.model.second_model import needs_second_model, placed_beside
from gptmesh.plan.mesh_choice import Auto, check_machine, fit_for_training
from gptmesh.plan.search import PLANNED_KEYS
from gptmesh.runs.checkpoint import TOKENIZER, Checkpoint, Snapshot
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.runs.folder import (
    open_run_corpus,
)
from gptmesh.runs.job import described, has_devices_for, require_same_weights
from gptmesh.runs.links import lies_in
from gptmesh.runs.plan_inputs import matrices_fit_bfloat16, sources_of_run
from gptmesh.runs.reference import keep_reference, open_teacher
from gptmesh.runs.sources import (
    SOURCE_STEP,
    StoredModel,
    initial_snapshot,
    open_model,
    require_same_shape,
)
from gptmesh.text_files import read_text
from gptmesh.tokenizer import Tokenizer
from gptmesh.tokenizer.loading import BUILT_IN_TOKENIZERS
from gptmesh.tokenizer.new_tokens import missing_markers
from gptmesh.training import resuming
from gptmesh.training.run_data import prepare_run_data
from gptmesh.training.run_tokens import (
    another_tokenizer,
    choose_rows,
    note_on_tokens,
    require_new_tokens,
    with_restarted_rows,
    with_run_tokenizer,
)
from gptmesh.waiting import waiting

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    job: Job
    config: Config
    corpus: Corpus
    tokenizer: Tokenizer | None
    start: Snapshot
    has_other_data: bool  # Than the checkpoint that it resumes from.
    resumed_config: Config | None  # What the checkpoint that it resumes from was trained with.
    notes: Sequence[str]  # Settings that have no effect. Shown once nothing more can be refused.
    note_on_tokens: str = ""

    @property
    def takes_samples(self) -> bool:
        return self.config.asks_for_samples and not _why_no_samples(self.config, self.tokenizer)

    def write_description(self) -> None:
        """The chief writes the config, tokenizer and reference model. The other ranks wait."""
        self.job.from_chief("the description", self._write_description)
        if self.note_on_tokens:
            logger.info("%s", self.note_on_tokens)

    def _write_description(self) -> None:
        folder = self.config.model_path
        if not self.start.step:  # It may be from an attempt with other settings.
            ownership.remove_within(Checkpoints(folder, "best").folder, ownership.CHECKPOINTS)
        keep_reference(self.config, self.start)
        write_run_config(folder, self.config)
        if self.tokenizer:
            self.tokenizer.save(storage.join(folder, TOKENIZER))


@waiting("Setting up the run")
def set_up(
    job: Job,
    given: ConfigValues,
    data: Sequence[Source],
    auto: Auto | None = None,
    eval_data: Sequence[Source] = (),
) -> Run:
    folder, notes = given.model_path, []
    earlier = load_config(folder) if is_run_folder(folder) and not given.is_run_folder else None
    source: StoredModel | None
    checkpoint = Checkpoints(folder).to_resume_from(job)
    # An import's checkpoint is at step 0, and is fine-tuned like any other source of weights.
    resumed = checkpoint if checkpoint and checkpoint.step else None
    init_from = given.values.get("init_from", earlier.init_from if earlier else None)
    if not resumed:
        _require_sources_to_last(folder, init_from, given.values.get("teacher"))
    if checkpoint:
        resuming.require_same_start(checkpoint, folder, init_from)
        source = StoredModel(checkpoint.config, checkpoint.tokenizer(), checkpoint.snapshot())
        if init_from:  # Its source may have moved since.
            init_from = checkpoint.config.init_from
    else:
        source = open_model(init_from, job=job) if init_from else None
    config = _settle_config(job, given, source, init_from, resumes=resumed is not None)
    config = _with_one_length(given, config)
    if config.mesh_shape is not None and auto != "mesh":
        check_machine(config)
    if data or (earlier and not earlier.datasets and "datasets" not in given.overridden):
        if config.datasets:
            used = "the text that was given" if data else "the text that the run began with"
            notes.append(f'Training on {used}. "datasets" is not used.')
        config = config.replace(datasets=())
    counts = {"the number of data files": len(data)}
    counts["the number of validation files"] = len(eval_data)
    job.require_same("the config", described(config) | counts)
    require_same_weights(source, job)
    template = _chat_template(config, resumed)
    original, files = source, (data, eval_data)
    source, corpus, tokenizer, uses_template = _open_data(
        job, config, original, template, *files, resumed
    )
    # Only the data shows whether the model's own template is taught, which DPO cannot do.
    teaches = uses_template and template is None and config.objective != "dpo"
    may_add = teaches and data and not resumed
    if may_add and tokenizer and (markers := missing_markers(tokenizer)):
        job.barrier()  # The others may still be opening what is now replaced.
        extended = config.replace(new_tokens=[*config.new_tokens, *markers])
        source, corpus, tokenizer, _ = _open_data(job, extended, original, template, *files)
    n_vocab = source.config.n_vocab if source else config.n_vocab or corpus.n_vocab
    config = config.replace(n_vocab=n_vocab, eos_id=corpus.eos_id)
    of_tokens = ""
    if tokenizer and not resumed:
        rows = choose_rows(config, tokenizer, original, uses_template)
        source = source and with_restarted_rows(source, rows.restarted)
        if config.lora_rank and not config.train_embeddings:
            config = config.replace(lora_token_ids=[*config.lora_token_ids, *rows.trained])
        of_tokens = note_on_tokens(config, tokenizer, original, rows)
    if config.mask_documents and not corpus.has_text:
        notes.append('"mask_documents" has no effect: examples never see one another.')
        config = config.replace(mask_documents=False)  # Or exports would cut their turns apart.
    if resumed:
        resuming.require_same_run(config, resumed, given.values.get("teacher"), tokenizer)
        config = config.replace(teacher=resumed.config.teacher)
    sources = sources_of_run(config) if resumed else _sources(config, source, tokenizer, job)
    with waiting("Fitting the model to the machine"):
        config = fit_for_training(config.replace(sources=sources), auto)
    if sources.teacher:
        placed_beside(sources.teacher, config)
    if config.train_epochs:
        config = config.replace(train_steps=corpus.steps_for(config.train_epochs))
    job.require_same("the data", {"their data": corpus.fingerprint} | described(config))
    start = (
        resumed.snapshot() if resumed else initial_snapshot(config, job, source and source.merged())
    )
    other_data = start.memory.get("data", corpus.fingerprint) != corpus.fingerprint
    memory = {**resuming.names_as_given(given), **start.memory, **corpus.memory}
    if original and original.config.lora_rank and not resumed:
        memory[SOURCE_STEP] = original.snapshot.step
    start = dataclasses.replace(start, memory=memory)
    for key in {"layout": ["layout"], "mesh": ["mesh_shape", "layout"]}.get(auto or "", []):
        if key in given.overridden and given.values[key] not in (None, getattr(config, key)):
            notes.append(f'"{key}" has no effect: the planner was asked to choose it.')
    notes += keys_without_effect(given, config)
    if config.reduce_dtype != "float32" and job.size == 1:
        notes.append('"reduce_dtype" has no effect: that needs several processes.')
    notes += _unused_settings(given, config, bool(data), bool(eval_data), source, tokenizer)
    before = resumed.config if resumed else None
    return Run(job, config, corpus, tokenizer, start, other_data, before, notes, of_tokens)


def _open_data(
    job: Job,
    config: Config,
    source: StoredModel | None,
    template: str | None,
    data: Sequence[Source],
    eval_data: Sequence[Source],
    resumed: Checkpoint | None = None,
) -> tuple[StoredModel | None, Corpus, Tokenizer | None, bool]:
    """The source with any new tokens, the data, its tokenizer, and whether the template is used."""
    if source:
        n_before = source.config.n_vocab
        source = with_run_tokenizer(source, config, template, bool(data), bool(resumed))
        if config.n_vocab == n_before:
            config = config.replace(n_vocab=source.config.n_vocab)
        where = config.init_from or config.model_path
        require_same_shape(config, source.config, where, keys=["n_vocab"])
        template = None if source.tokenizer else template
    if data or eval_data:
        with waiting("Checking the text" if resumed else "Preparing the text"):
            prepare_run_data(job, data, eval_data, config, source, template, bool(resumed))
    with job.chief_first():
        corpus = open_run_corpus(config, order=order_of(resumed.memory if resumed else {}))
    tokenizer = _settle_tokenizer(corpus, source)
    require_new_tokens(config, tokenizer, bool(resumed))
    if tokenizer is None:
        return source, corpus, None, False
    chosen = tokenizer if template is None else tokenizer.with_chat_template(template)
    tokenizer = corpus.with_own_template(chosen)
    corpus.require_variables(config.chat_template_kwargs.to_json())
    in_text = bool(tokenizer.has_chat_template and config.special_tokens_in_text)
    return source, corpus, tokenizer, corpus.uses_template or in_text


def _require_sources_to_last(folder: str, *sources: str | None) -> None:
    """A run that begins clears what an earlier attempt left."""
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


def _settle_config(
    job: Job, given: ConfigValues, source: StoredModel | None, init_from: str | None, resumes: bool
) -> Config:
    if source is None:
        return _with_absolute_paths(given.build(), None)
    inherited = [*SHAPE_KEYS, "eos_id", "family", "chat_template_kwargs"]
    if resumes:
        inherited += [*ADAPTER_KEYS, *READING_KEYS, "new_tokens"]
        if "mesh_shape" not in given.values and has_devices_for(source.config, job):
            inherited += PLANNED_KEYS  # The same mesh gives the same bits.
    config = given.build(**{key: getattr(source.config, key) for key in inherited})
    config = config.replace(n_vocab=config.n_vocab or source.config.n_vocab, init_from=init_from)
    if resumes:
        if set(config.lora_token_ids) <= set(source.config.lora_token_ids):  # The run added some.
            config = config.replace(lora_token_ids=source.config.lora_token_ids)
        require_same_shape(config, source.config, config.model_path, resuming=True)
    else:
        where = init_from or config.model_path
        keys = [key for key in SHAPE_KEYS if key != "n_vocab"]  # New tokens may raise it.
        require_same_shape(config, source.config, where, keys=keys)
    return _with_absolute_paths(config, source.config if resumes else None)


def _with_one_length(given: ConfigValues, config: Config) -> Config:
    """Of `train_steps` and `train_epochs`, an override wins, and otherwise the epochs do."""
    if "train_steps" not in given.overridden:
        return config
    if "train_epochs" in given.overridden and config.train_epochs:
        raise InputError('--set: "train_epochs" stands in place of "train_steps". Give only one.')
    return config.replace(train_epochs=None)


def _chat_template(config: Config, resumed: Checkpoint | None) -> str | None:
    """The text of the key's file. A resumed run has its own copy, and the file may be gone."""
    if config.chat_template is None:
        return None
    if resumed and resumed.config.chat_template == config.chat_template:
        return None
    return read_text(config.chat_template)


def _absolute(name: str | None, before: str | None = None) -> str | None:
    """The path that a run had `before` may be gone, if the run keeps its own copy."""
    is_local = name and (os.path.exists(name) or os.path.abspath(name) == before)
    return os.path.abspath(name) if name and is_local else name


def _with_absolute_paths(config: Config, resumed: Config | None) -> Config:
    """So that the run finds its data again from any working folder."""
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
            raise another_tokenizer()
        logger.warning(
            "The data's tokenizer has %d ids and the model's %d, since they differ in their added "
            "tokens. The model's is used.",
            *(of_data.n_vocab, own.n_vocab),
        )
    return own or of_data


def _why_no_samples(config: Config, tokenizer: Tokenizer | None) -> str | None:
    if config.mlm_training:
        return 'a model with "mlm_training" cannot generate text'
    return None if tokenizer else "the data names no tokenizer"


def _unused_settings(
    given: ConfigValues,
    config: Config,
    has_text: bool,
    has_eval_data: bool,
    source: StoredModel | None,
    tokenizer: Tokenizer | None,
) -> Iterator[str]:
    if has_eval_data and has_text and "eval_fraction" in given.overridden:
        yield '"eval_fraction" has no effect: the validation data was given.'
    from_file = set() if given.is_run_folder else given.values.keys() - given.overridden
    if config.train_epochs and from_file >= {"train_steps", "train_epochs"}:
        yield '"train_steps" has no effect: "train_epochs" stands in its place.'
    if not has_text:
        names = [key for key in ["tokenizer", "eval_fraction"] if key in given.overridden]
        if "tokenizer" in names and reads_bare_token_files(config):
            names.remove("tokenizer")
        if not has_eval_data:
            names += [key for key in READING_KEYS if key in given.overridden]
        for name in names:
            yield f'"{name}" has no effect: it applies to raw text, and none was given.'
    elif config.init_from and source and source.tokenizer and "tokenizer" in given.overridden:
        yield '"tokenizer" has no effect: a fine-tuned model keeps its own.'
    if config.asks_for_samples and (reason := _why_no_samples(config, tokenizer)):
        yield f"No samples are taken: {reason}."
