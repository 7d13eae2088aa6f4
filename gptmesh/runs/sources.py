"""Opening a run, a config that names one, or a Hugging Face model; and importing it as a run."""

import contextlib
import dataclasses
import difflib
import json
import logging
import os
from collections.abc import Iterator, Sequence

from gptmesh import storage
from gptmesh.cluster.job import ONE_PROCESS, Job
from gptmesh.config import (
    ADAPTER_KEYS,
    SHAPE_KEYS,
    TUNABLE_KEYS,
    Config,
    ConfigValues,
    is_run_folder,
    parse_overrides,
    read_config_values,
    resolve,
    shipped_configs,
    write_run_config,
)
from gptmesh.errors import InputError, option
from gptmesh.interop.formats import export
from gptmesh.model.adapters import merge_adapters, other_base_weight, stack_adapters
from gptmesh.model.initial import InitialWeights
from gptmesh.model.new_rows import with_new_rows
from gptmesh.model.weights import Weights, read_in_bands, weight_specs
from gptmesh.publishing import publishing, require_empty
from gptmesh.runs.checkpoint import TOKENIZER, Checkpoint, Snapshot, write_checkpoint
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.text_files import read_text
from gptmesh.tokenizer import Tokenizer
from gptmesh.tokenizer.chat import with_chat_template
from gptmesh.waiting import waiting

logger = logging.getLogger(__name__)


Step = int | str  # A number, "latest" or "best".
SOURCE_STEP = "source_step"  # In a checkpoint's memory, if its source had adapters.


@dataclasses.dataclass(frozen=True)
class StoredModel:
    config: Config
    tokenizer: Tokenizer | None
    snapshot: Snapshot
    overridden: frozenset[str] = frozenset()  # The keys that the user set on opening it.

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "StoredModel":
        return cls(checkpoint.config, checkpoint.tokenizer(), checkpoint.snapshot())

    @property
    def step(self) -> int | None:
        """None for a model that came from elsewhere, and was not trained here."""
        is_checkpoint = isinstance(self.snapshot.weights, Checkpoint)
        return self.snapshot.step if is_checkpoint or self.snapshot.step else None

    def merged(self) -> "StoredModel":
        """The same model with its adapters folded in."""
        config, weights = merge_adapters(self.config, self.snapshot.weights)
        return StoredModel(config, self.tokenizer, Snapshot(weights, self.snapshot.step))

    def with_tokenizer(self, tokenizer: Tokenizer) -> "StoredModel":
        """With initial rows for the tokens that it adds. The tables grow if none are spare."""
        own = self.tokenizer
        if own is None or tokenizer.n_vocab <= own.n_vocab:
            return dataclasses.replace(self, tokenizer=tokenizer)
        merged, like = self.merged(), {}
        for token in range(own.n_vocab, tokenizer.n_vocab):
            like[token] = [own.eos_id]
            with contextlib.suppress(InputError):  # A tokenizer of characters may lack some.
                like[token] = own.encode(tokenizer.decode([token])) or like[token]
        n_vocab = max(tokenizer.n_vocab, merged.config.n_vocab or 0)
        end_ids = own.eos_id, *tokenizer.eos_ids
        weights = with_new_rows(merged.snapshot.weights, n_vocab, like, end_ids)
        return StoredModel(merged.config.replace(n_vocab=n_vocab), tokenizer, Snapshot(weights))

    def for_inference(self) -> "StoredModel":
        """Merged, unless the weights are to be rounded, which would round the adapters away."""
        return self if self.config.rounds_weights else self.merged()

    def export(self, kind: str, output: str, dtype: str = "float32") -> None:
        config, weights, tokenizer = self.config, self.snapshot.weights, self.tokenizer
        # An `eos_id` or `n_ctx` that the user set replaces the stored one.
        if tokenizer and config.eos_id not in (None, tokenizer.eos_id):
            tokenizer = Tokenizer.from_json(tokenizer.to_json(), config.eos_id, tokenizer.settings)
        if tokenizer and "n_ctx" in self.overridden and config.n_ctx != tokenizer.settings.context:
            tokenizer = tokenizer.with_context(0)
        with waiting(f"Exporting to {output}"):
            if kind == "peft":
                config, weights = _on_first_base(config, self.snapshot)
            export(kind, config, weights, tokenizer, output, dtype, self.step)


def _on_first_base(config: Config, snapshot: Snapshot) -> tuple[Config, Weights]:
    """Follows `init_from` to a base without adapters, and stacks all the adapters on that."""
    weights, step, seen = snapshot.weights, snapshot.memory.get(SOURCE_STEP), set()
    while config.lora_rank and (name := config.init_from) and name not in seen:
        seen.add(name)
        for lower in _with_adapters(name):
            # Rounded weights cannot tell one checkpoint from the next.
            if config.rounds_weights and lower.snapshot.step != step:
                continue
            # The tolerance allows for a merge that another machine rounded differently.
            if not other_base_weight(config, weights, lower.merged().snapshot.weights, 1e-6):
                below, step = lower.snapshot.weights, lower.snapshot.memory.get(SOURCE_STEP)
                config, weights = stack_adapters(lower.config, below, config, weights)
                break
    return config, weights


def _with_adapters(model: str) -> Iterator[StoredModel]:
    """A PEFT folder, or every checkpoint of a LoRA run, which may have trained on since."""
    from gptmesh.interop.hf_source import ModelSource

    with contextlib.suppress(InputError):  # If it is gone, the export reports that.
        if not is_ours(model):
            if ModelSource(model).adapter_config_path:
                yield open_model(model, job=ONE_PROCESS)
            return
        config = run_config(model, ())
        for kept in (Checkpoints(config.model_path), Checkpoints(config.model_path, "best")):
            for checkpoint in kept.readable() if config.lora_rank else ():
                yield StoredModel(checkpoint.config, None, checkpoint.snapshot())


def open_model(
    model: str, overrides: Sequence[str] = (), step: Step = "latest", *, job: Job
) -> StoredModel:
    """A model to evaluate, sample or export. A run's own mesh is dropped unless asked for."""
    overridden = frozenset(parse_overrides(overrides))
    if is_ours(model):
        config = run_config(model, overrides)
        named = read_config_values(model, overrides).checkpoint
        if named and step not in ("latest", named):
            raise InputError(f"{model}: names a checkpoint already. Drop {option('step')}.")
        checkpoint = _choose_checkpoint(config.model_path, named, step, job)
        require_same_shape(config, checkpoint.config, checkpoint.folder)
        opened = StoredModel(config, checkpoint.tokenizer(), checkpoint.snapshot())
    else:
        opened = _open_hugging_face(model, overrides, step)
    tokenizer, template = opened.tokenizer, opened.config.chat_template
    # The template that a run was trained with is in its tokenizer already.
    if tokenizer and template and "chat_template" in overridden:
        tokenizer = with_chat_template(tokenizer, read_text(template))
    return dataclasses.replace(opened, tokenizer=tokenizer, overridden=overridden)


def run_config(model: str, overrides: Sequence[str]) -> Config:
    """The config of an existing run, under what MODEL and the overrides say."""
    given = read_config_values(model, overrides).with_auto_precision()
    folder = given.model_path
    if not is_run_folder(folder):
        raise InputError(f'{folder}: holds no run. Train {model} first, or correct "model_path".')
    stored = read_config_values(folder).with_auto_precision()
    return resolve(dataclasses.replace(given, config_dir=stored.config_dir), stored.values, "load")


def _choose_checkpoint(model_path: str, named: str | None, step: Step, job: Job) -> Checkpoint:
    """Opens its weights. The optimizer's state is neither read nor checked."""
    kind, _, number = (named or "").partition("/step-")
    if number:
        return Checkpoints(model_path, kind).open(int(number), job, weights_only=True)
    checkpoints, best, step = (
        Checkpoints(model_path),
        Checkpoints(model_path, "best"),
        named or step,
    )
    if isinstance(step, int):
        only_in_best = best.is_finished(step) and not checkpoints.is_finished(step)
        return (best if only_in_best else checkpoints).open(step, job, weights_only=True)
    if step not in ("latest", "best"):
        raise InputError(f'the step is "{step}". Give a number, "latest" or "best".')
    found = (best if step == "best" else checkpoints).latest(job, weights_only=True)
    if found is None and step == "best":
        raise InputError(f"{model_path}: has no best checkpoint, since none was evaluated yet.")
    if found is None:
        advice = f"Use {option('step', 'best')}." if best.steps() else "Train it first."
        raise InputError(f"{model_path}: has no checkpoint. {advice}")
    return found


def starting_point(config: Config, job: Job, training: bool) -> Snapshot | None:
    """The newest checkpoint; without one, training starts from the initial weights."""
    if checkpoint := Checkpoints(config.model_path).to_resume_from(job, weights_only=not training):
        require_same_shape(config, checkpoint.config, checkpoint.folder, resuming=training)
        return checkpoint.snapshot()
    return initial_snapshot(config, job) if training else None


def initial_snapshot(config: Config, job: Job, source: StoredModel | None = None) -> Snapshot:
    if config.init_from and source is None:
        source = open_model(config.init_from, job=job).merged()
    return Snapshot(InitialWeights(config, source.snapshot.weights if source else None))


def require_same_shape(
    config: Config,
    trained: Config,
    where: str,
    resuming: bool = False,
    keys: Sequence[str] = (*SHAPE_KEYS, *ADAPTER_KEYS),
) -> None:
    """A resumed run must keep every key. Other uses may change tunable ones, with a warning."""
    has_positions = config.n_ctx < trained.n_ctx or config.rotary_emb
    changed = []
    for key in keys:
        # Skip derived sizes: the key that they follow from is compared too.
        same_value = getattr(config, key) == getattr(trained, key)
        if same_value or config.meaning(key) == trained.meaning(key):
            continue
        if key == "n_ctx" and has_positions and not resuming:
            if config.uses_long_rope != trained.uses_long_rope:
                changed.append(f'At an "n_ctx" of {config.n_ctx}, LongRoPE takes other factors.')
            continue
        ours, theirs = (json.dumps(of.to_dict()[key]) for of in (config, trained))
        difference = f'"{key}" is {ours}, but {where} holds a model with {theirs}.'
        if resuming or key not in TUNABLE_KEYS:
            raise InputError(
                f"{config.source}: {difference} Use that value, or train a new model "
                f"({option('new', True)} moves a run aside)."
            )
        changed.append(difference)
    for difference in changed:
        logger.warning("%s The same weights now compute something else.", difference)


def check_shapes(config: Config, weights: Weights) -> None:
    for name, spec in weight_specs(config).items():
        found = weights.shapes.get(name)
        longer_context = (
            name == "wpe" and found and found[1:] == spec.shape[1:] and found > spec.shape
        )
        if found != spec.shape and not longer_context:
            raise InputError(
                f'{config.source}: needs "{name}" of shape {spec.shape}, but the stored weights '
                f"have {found}. Use the config that they were trained with."
            )


def is_ours(model: str) -> bool:
    """Whether MODEL names a run or a config, and not a Hugging Face model."""
    if storage.is_dir(model):
        theirs = (storage.join(model, name) for name in ("config.json", "adapter_config.json"))
        return is_run_folder(model) or not any(map(storage.exists, theirs))
    if storage.exists(model) or storage.is_remote(model) or model.endswith(".json"):
        return True
    if os.path.isdir(os.path.dirname(model)):
        return True  # A mistyped run folder is not looked for on the hub.
    # A near miss of a shipped name is a typo, which the config loader explains.
    return bool(difflib.get_close_matches(model, shipped_configs(), cutoff=0.85))


def _open_hugging_face(name: str, overrides: Sequence[str], step: Step) -> StoredModel:
    from gptmesh.interop.hf_import import open_hf_model
    from gptmesh.interop.hf_source import ModelSource
    from gptmesh.interop.peft_adapters import open_adapters

    changes = parse_overrides(overrides)
    with waiting(f"Opening {name}" if os.path.exists(name) else f"Fetching {name}"):
        source = ModelSource(name)
        pretrained = (open_adapters if source.adapter_config_path else open_hf_model)(source)
    if step != "latest":
        raise InputError(
            f"{name}: is a Hugging Face model, which has no steps. Drop {option('step')}."
        )
    config = resolve(ConfigValues(changes, frozenset(changes), name), pretrained.values, "load")
    require_same_shape(config, Config.from_dict(pretrained.values), name)
    return StoredModel(config, pretrained.tokenizer, Snapshot(pretrained.weights))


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
    with publishing(output, last="config.json") as draft:
        write_checkpoint(
            Checkpoints(draft).path(model.snapshot.step),
            read_in_bands(weights, weights.shapes if resume else shapes),
            step=model.snapshot.step,
            config=config,
            tokenizer=model.tokenizer,
        )
        if model.tokenizer:
            model.tokenizer.save(storage.join(draft, TOKENIZER))
        write_run_config(draft, config)
    if "model_path" in parse_overrides(overrides):
        logger.warning('"model_path" has no effect: the run is written to %s.', output)
    return model
