"""Where weights come from: a run folder, a config that names one, or a Hugging Face model."""

import dataclasses
import difflib
import os
from collections.abc import Sequence
from typing import Any

from gptmesh import storage
from gptmesh.config import (
    ADAPTER_KEYS,
    SHAPE_KEYS,
    Config,
    is_run_folder,
    parse_overrides,
    read_config_values,
    shipped_configs,
)
from gptmesh.data import Tokenizer
from gptmesh.errors import InputError
from gptmesh.estimator.run_files.checkpoint import Checkpoint, Snapshot
from gptmesh.estimator.run_files.checkpoints import Checkpoints
from gptmesh.export.formats import export
from gptmesh.model.adapters import merge_adapters
from gptmesh.model.initial import InitialWeights
from gptmesh.model.weights import Weights, weight_specs
from gptmesh.waiting import waiting

Step = int | str  # A number, "latest" or "best".
# Keys that can say one thing in several ways.
_MEANINGS = {"attention_types": "layer_attention", "n_inner": "mlp_width", "n_kv_head": "kv_heads"}


@dataclasses.dataclass(frozen=True)
class StoredModel:
    config: Config
    tokenizer: Tokenizer | None
    snapshot: Snapshot

    def merged(self) -> "StoredModel":
        """The same model with its adapters folded in."""
        config, weights = merge_adapters(self.config, self.snapshot.weights)
        return StoredModel(config, self.tokenizer, Snapshot(weights, self.snapshot.step))

    def for_inference(self) -> "StoredModel":
        """Merged, unless the weights are to be rounded, which would round the adapters away."""
        return self if self.config.rounds_weights else self.merged()

    def export(self, kind: str, output: str) -> None:
        merged = self.merged()
        with waiting(f"Exporting to {output}"):
            export(kind, merged.config, merged.snapshot.weights, self.tokenizer, output)


def open_model(model: str, overrides: Sequence[str] = (), step: Step = "latest") -> StoredModel:
    """A model to evaluate, sample or export. A run's own mesh is dropped unless asked for."""
    if not is_ours(model):
        return _open_hugging_face(model, overrides, step)
    config = run_config(model, overrides)
    checkpoint = choose_checkpoint(config.model_path, step)
    require_same_shape(config, checkpoint.config, checkpoint.folder, may_shorten=True)
    return StoredModel(config, checkpoint.tokenizer(), checkpoint.snapshot())


def run_config(model: str, overrides: Sequence[str]) -> Config:
    """The config of an existing run, under what MODEL and the overrides say."""
    given = read_config_values(model, overrides)
    folder = given.model_path
    if not is_run_folder(folder):
        raise InputError(f'{folder}: holds no run. Train {model} first, or correct "model_path".')
    stored = read_config_values(folder)
    # A config file says what a run was to be. The run itself knows what it became.
    chosen = {
        key: value
        for key, value in given.values.items()
        if key in given.overridden or not (given.is_run_folder or key in ("n_ctx", "datasets"))
    }
    values = stored.values | {"mesh_shape": None, "layout": None} | chosen
    return Config.from_dict(values, given.source, stored.config_dir)


def choose_checkpoint(model_path: str, step: Step) -> Checkpoint:
    """For its weights. The optimizer's state is neither read nor checked."""
    checkpoints, best = Checkpoints(model_path), Checkpoints(model_path, "best")
    if isinstance(step, int):
        only_in_best = best.is_finished(step) and not checkpoints.is_finished(step)
        return (best if only_in_best else checkpoints).open(step, weights_only=True)
    if step not in ("latest", "best"):
        raise InputError(f'the step is "{step}". Give a number, "latest" or "best".')
    found = (best if step == "best" else checkpoints).latest(weights_only=True)
    if found is None and step == "best":
        raise InputError(f"{model_path}: has no best checkpoint, since none was evaluated yet.")
    if found is None:
        advice = "Use --step best." if best.steps() else "Train it first."
        raise InputError(f"{model_path}: has no checkpoint. {advice}")
    return found


def starting_point(config: Config, training: bool) -> Snapshot | None:
    """The newest checkpoint; without one, training starts from the initial weights."""
    if checkpoint := Checkpoints(config.model_path).to_resume_from(weights_only=not training):
        require_same_shape(config, checkpoint.config, checkpoint.folder, may_shorten=not training)
        return checkpoint.snapshot()
    return initial_snapshot(config) if training else None


def initial_snapshot(config: Config, source: StoredModel | None = None) -> Snapshot:
    if config.init_from and source is None:
        source = open_model(config.init_from).merged()
    return Snapshot(InitialWeights(config, source.snapshot.weights if source else None))


def require_same_shape(
    config: Config,
    trained: Config,
    where: str,
    may_shorten: bool,
    keys: Sequence[str] = (*SHAPE_KEYS, *ADAPTER_KEYS),
) -> None:
    def value(of: Config, key: str) -> Any:
        return getattr(of, _MEANINGS.get(key, key))

    has_positions = config.n_ctx < trained.n_ctx or config.rotary_emb
    for key in keys:
        is_free = key == "n_ctx" and may_shorten and has_positions
        if value(config, key) != value(trained, key) and not is_free:
            ours, theirs = (of.to_dict()[key] for of in (config, trained))
            raise InputError(
                f'{config.source}: "{key}" is {ours}, but {where} holds a model with {theirs}. '
                "Use that value, or train a new model (--new moves a run aside)."
            )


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
    if storage.is_dir(model):
        return is_run_folder(model) or not storage.exists(storage.join(model, "config.json"))
    if storage.exists(model) or storage.is_remote(model) or model.endswith(".json"):
        return True
    if os.path.isdir(os.path.dirname(model)):
        return True  # A mistyped run folder is not looked for on the hub.
    # A near miss of a shipped name is a typo, which the config loader explains.
    return bool(difflib.get_close_matches(model, shipped_configs(), cutoff=0.85))


def _open_hugging_face(name: str, overrides: Sequence[str], step: Step) -> StoredModel:
    from gptmesh.export.hf_import import open_hf_model

    changes = parse_overrides(overrides)
    with waiting(f"Opening {name}" if os.path.exists(name) else f"Fetching {name}"):
        pretrained = open_hf_model(name)
    if step != "latest":
        raise InputError(f"{name}: is a Hugging Face model, which has no steps. Drop --step.")
    config = Config.from_dict(pretrained.values | changes, name)
    require_same_shape(config, Config.from_dict(pretrained.values), name, may_shorten=True)
    return StoredModel(config, pretrained.tokenizer, Snapshot(pretrained.weights))
