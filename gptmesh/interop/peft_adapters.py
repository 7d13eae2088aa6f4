"""LoRA adapters in PEFT's format, in and out.

Where a family joins q, k and v in one matrix, PEFT has one adapter for it and we have three. Going
in, they share its A. Going out, their A's are stacked and their B's lie along a diagonal.

Of the token tables, PEFT stores the trained values, where we store the change. AutoPeftModel grows
the base's tables to fit the tokenizer.
"""

import dataclasses
import logging
import math
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from gptmesh import storage
from gptmesh.config import SHAPE_KEYS, Config, read_json_object
from gptmesh.config.messages import show
from gptmesh.errors import InputError, setting
from gptmesh.families.family import Family, HfConfig
from gptmesh.families.multimodal import MULTIMODAL, TEXT_PREFIXES, Multimodal
from gptmesh.interop.hf_config import choose_family, from_hf_config
from gptmesh.interop.hf_export import exported_context, warn_of_long_rope
from gptmesh.interop.hf_import import Pretrained, open_hf_model
from gptmesh.interop.hf_source import ADAPTER_CONFIG, ModelSource
from gptmesh.interop.hf_tensors import HfTensor, Part, hf_tensors, value_change
from gptmesh.interop.safetensors_files import (
    FLOAT_TYPES,
    OutputTensor,
    TensorFiles,
    write_tensor_file,
)
from gptmesh.model.adapters import OverBase, merge_adapters, other_base_weight
from gptmesh.model.decoder import decoder_of
from gptmesh.model.layers.linear import Linear
from gptmesh.model.new_rows import TABLES, GrownWeights, read_rows
from gptmesh.model.weights import LazyWeights, Weights, weight_specs, without_adapters
from gptmesh.tokenizer import Tokenizer
from gptmesh.tokenizer.hf_files import write_hf_tokenizer

logger = logging.getLogger(__name__)

ADAPTER_FILE = "adapter_model.safetensors"
ROWS, WHOLE = "trainable_token_indices", "modules_to_save"
_HEAD = "lm_head"  # In every family since transformers 5, whatever its files call it.
_TABLE_TENSORS = {
    ROWS: "base_model.model.{}.token_adapter.trainable_tokens_delta",
    WHOLE: "base_model.model.{}.weight",
}
# Settings that are read here, that the tensors' names repeat, or that change no result. Any other
# must be off, so that one which PEFT adds later is refused too.
_UNDERSTOOD = (
    *("peft_type", "task_type", "base_model_name_or_path", "r", "lora_alpha", "use_rslora"),
    *("bias", "init_lora_weights", "target_modules", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "lora_dropout", "fan_in_fan_out", "inference_mode", "peft_version"),
    *("auto_mapping", "megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying"),
    *(ROWS, WHOLE),
)
_CHOICES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none", None),
    # The other ways to begin, such as PiSSA, also change the base.
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),
}
_DEFAULTS = {"r": 8, "lora_alpha": 8.0, "use_rslora": False}


def _as_loaded(family: Family, prefix: str | None) -> Family:
    """With the names that its modules have in transformers, after any other `prefix`."""
    names = {layer: family.module_names.get(x, x) for layer, x in family.names.items()}
    return dataclasses.replace(family, names=names, prefix=prefix or family.prefix)


def _modules(family: Family, theirs: Config) -> dict[str, HfTensor]:
    """Their matrices that we can put adapters beside, by the name of the module."""
    kernels = {f"{path}/{x.kernel.name}" for path, x in decoder_of(theirs).find(Linear)}
    return {
        name.removesuffix(".weight"): tensor
        for name, tensor in hf_tensors(family, theirs).items()
        if tensor.parts[0].weight in kernels
    }


def _their_shapes(module: str, tensor: HfTensor, rank: int) -> dict[str, tuple[int, ...]]:
    """A, and then B."""
    inputs, outputs = tensor.parts[0].shape[0], sum(part.shape[1] for part in tensor.parts)
    name = f"base_model.model.{module}.lora_{{}}.weight"
    return {name.format("A"): (rank, inputs), name.format("B"): (outputs, rank)}


def _our_name(part: Part, half: str) -> str:
    return part.weight.removesuffix("kernel") + half


def _as_b(tensor: HfTensor, rank: int) -> HfTensor:
    """B has the outputs of its matrix, in the same order."""
    parts = tuple(Part(_our_name(x, "lora_b"), (rank, x.shape[1])) for x in tensor.parts)
    return HfTensor(parts, transposed=True, groups=tensor.groups)


def open_adapters(source: ModelSource) -> Pretrained:
    """The base that a PEFT folder names, with its adapters beside it."""
    assert source.adapter_config_path
    settings = _read_settings(source.adapter_config_path)
    rank, alpha = settings.get("r"), settings.get("lora_alpha")
    if settings.get("use_rslora"):
        alpha *= math.sqrt(rank)  # rsLoRA divides by the rank's square root, not by the rank.
    base = source.base()
    path = source.require(ADAPTER_FILE, "Pickled adapters are never loaded: convert them.")
    family, theirs = from_hf_config(read_json_object(base.config_path), base.config_path)
    files = TensorFiles([path])
    # They may have been trained on a multimodal base's text model alone, or by transformers 4.
    names = [name.removeprefix("base_model.model.") for name in files.shapes]
    prefix = next((x for x in TEXT_PREFIXES for name in names if name.startswith(x)), None)
    family = _as_loaded(family, prefix)
    of_towers = [x for x in files.shapes if prefix and prefix not in x and _HEAD not in x]
    if of_towers:
        logger.warning("%s: the adapters for images and sound are left out.", source.name)
    tables = _StoredTables(settings, files, family, theirs)
    if theirs.per_layer_embd and tables.n_vocab != theirs.n_vocab:
        raise InputError(
            f"{source.name}: adds tokens, but lacks their per-layer embeddings. Merge the adapters "
            "into the model that they were trained on, and give that model."
        )
    pretrained = open_hf_model(base, source.tokenizer_files(base), tables.n_vocab)
    plain = Config.from_dict(pretrained.values, base.name)
    modules, frozen = _modules(family, theirs), GrownWeights(pretrained.weights, tables.n_vocab, {})
    stored = _match_modules(files, modules, settings, path, [*tables.names, *of_towers])
    holders = {
        _our_name(part, half): (module, part)
        for module in stored
        for part in modules[module].parts
        for half in ("lora_a", "lora_b")
    }
    values = pretrained.values | {
        "init_from": base.name,
        "n_vocab": tables.n_vocab,
        "lora_rank": rank,
        "lora_alpha": alpha,
        "lora_targets": sorted({name.split("/")[-2] for name in holders}),
        "lora_token_ids": tables.ids,
        "train_embeddings": tables.are_whole,
    }
    shapes = {name: spec.shape for name, spec in weight_specs(Config.from_dict(values)).items()}

    def load(name: str) -> np.ndarray:
        if (table := name.removesuffix("_change")) in TABLES:
            return tables.change(table, frozen)
        if name not in holders:  # A layer that they left without an adapter.
            return np.zeros(shapes[name], np.float32)
        module, part = holders[name]
        a, b = _their_shapes(module, modules[module], rank)
        if name.endswith("lora_a"):
            return files.read(a).T
        up = _as_b(modules[module], rank).take(Part(name, (rank, part.shape[1])), files.read(b))
        return up.astype(np.float32) / value_change(family, plain, theirs, part.weight)[0]

    weights = OverBase(LazyWeights(shapes, load), frozen, frozen.shapes)
    return Pretrained(values, weights, pretrained.tokenizer)


def _read_settings(path: str) -> HfConfig:
    settings = HfConfig(read_json_object(path), _DEFAULTS, path)
    for name, choices in _CHOICES.items():
        if settings.raw(name) not in choices:
            settings.refuse(name, f"{show(choices[0])} there")
    for name, value in settings.values.items():
        if name not in _UNDERSTOOD and value not in (None, False, {}, []):
            settings.refuse(name, "that setting off")
    return settings


def _match_modules(
    files: TensorFiles,
    modules: Mapping[str, HfTensor],
    settings: HfConfig,
    path: str,
    accounted_for: list[str],
) -> list[str]:
    """The modules that have adapters, once every tensor is known to belong to one."""
    targets, found = settings.raw("target_modules"), []
    expected: dict[str, tuple[int, ...]] = {}
    for module, tensor in modules.items():
        shapes = _their_shapes(module, tensor, settings.get("r"))
        listed = not isinstance(targets, list) or any(_is_named_by(module, x) for x in targets)
        if listed and not files.shapes.keys().isdisjoint(shapes):
            found.append(module)
            expected |= shapes
    if others := sorted(files.shapes.keys() - {*expected, *accounted_for}):
        raise InputError(
            f"{path}: holds {show(others[0])}, which is no adapter of a targeted attention or MLP "
            "matrix. Merge the adapters with PEFT, and give that model."
        )
    for name, shape in expected.items():
        if files.shapes.get(name) != shape or files.dtypes[name] not in FLOAT_TYPES:
            raise InputError(
                f'{path}: has no "{name}" of {show(shape)} floats. Check "r" and the base in '
                f"{ADAPTER_CONFIG}."
            )
    if not found:
        raise InputError(f"{path}: holds no adapters. Fetch it again.")
    return found


def export_peft(
    config: Config, weights: Weights, tokenizer: Tokenizer, output: str, dtype: str
) -> Family | Multimodal:
    """Gives the kind of the base."""
    base = _require_base(config, weights, tokenizer)
    warn_of_long_rope(config)
    family, theirs = choose_family(base)
    multimodal = MULTIMODAL.get(base.family or "")
    family = _as_loaded(family, TEXT_PREFIXES[0] if multimodal else None)
    specs = weight_specs(config)
    modules = {
        module: tensor
        for module, tensor in _modules(family, theirs).items()
        if any(_our_name(part, "lora_a") in specs for part in tensor.parts)
    }
    # All get the rank that the joined ones need, since few servers read PEFT's `rank_pattern`.
    own_rank, most_parts = config.lora_rank, max(len(x.parts) for x in modules.values())
    rank, alpha = own_rank * most_parts, (config.lora_alpha or own_rank) * most_parts
    pairs = {module: _their_shapes(module, x, rank) for module, x in modules.items()}
    holders = {name: modules[module] for module in modules for name in pairs[module]}
    of_tables, tables = _exported_tables(config, weights, family, theirs)

    def make(name: str) -> np.ndarray:
        """One tensor at a time, so that memory does not follow the model's size."""
        if name in tables:
            return tables[name]
        tensor = holders[name]
        a = np.zeros((rank, tensor.parts[0].shape[0]), np.float32)
        b = [np.zeros((rank, part.shape[1]), np.float32) for part in tensor.parts]
        for i, part in enumerate(tensor.parts):
            if _our_name(part, "lora_a") in specs:
                rows = slice(i * own_rank, (i + 1) * own_rank)
                down, up = (weights.read(_our_name(part, x)) for x in ("lora_a", "lora_b"))
                a[rows], b[i][rows] = down.reshape(-1, own_rank).T, up.reshape(own_rank, -1)
                b[i] *= value_change(family, base, theirs, part.weight)[0]
        return a if ".lora_A." in name else _as_b(tensor, rank).join(b)

    shapes = {name: shape for pair in pairs.values() for name, shape in pair.items()}
    shapes |= {name: values.shape for name, values in tables.items()}
    tensors = {x: OutputTensor.of(x, shapes[x], dtype, lambda name: [make(name)]) for x in shapes}
    write_tensor_file(storage.join(output, ADAPTER_FILE), tensors)
    targets: list[str] | str = _targets(list(modules), list(hf_tensors(family, theirs)))
    if multimodal:  # The other towers' modules end alike.
        targets = rf"{re.escape(family.prefix)}(.*\.)?({'|'.join(map(re.escape, targets))})"
    write_hf_tokenizer(output, tokenizer, family, exported_context(config, tokenizer))
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": config.init_from,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": config.lora_dropout,
        "target_modules": targets,
        "fan_in_fan_out": family.inputs_first,
        "bias": "none",
        "inference_mode": True,
    }
    storage.write_json(storage.join(output, ADAPTER_CONFIG), settings | of_tables)
    return multimodal or family


def _targets(modules: list[str], tensors: list[str]) -> list[str]:
    """The shortest endings of the modules' names that match no other module."""
    others = {name.removesuffix(".weight") for name in tensors}.difference(modules)

    def ending(module: str) -> str:
        words = module.split(".")
        endings = (".".join(words[-count:]) for count in range(1, len(words) + 1))
        return next(x for x in endings if not any(_is_named_by(name, x) for name in others))

    return sorted(set(map(ending, modules)))


def _require_base(config: Config, weights: Weights, tokenizer: Tokenizer) -> Config:
    """The model that `init_from` names, if PEFT will compute on it what we do on our own base."""
    name, advice = config.init_from, "Export it as hf"
    if not config.lora_rank:
        raise InputError(f'{config.source}: has no adapters ("lora_rank" is 0). {advice}.')
    advice += f", or name its base as a Hugging Face model with {setting('init_from', 'NAME')}."
    is_gone = name and os.path.isabs(name) and not os.path.isdir(name)
    if not name or is_gone or storage.exists(storage.join(name, "checkpoints")):
        raise InputError(
            f"{config.source}: its base is no Hugging Face model at hand, nor adapters on one that "
            f"are still as it found them. {advice}"
        )
    if (source := ModelSource(name)).adapter_config_path:
        raise InputError(f"{config.source}: its base, {name}, has changed since. {advice}")
    pretrained = open_hf_model(source)
    base, plain = Config.from_dict(pretrained.values, name), without_adapters(config)
    base = base.replace(n_vocab=max(base.n_vocab or 0, tokenizer.n_vocab))  # As PEFT grows it.
    choose_family(plain)  # Refuses options without weights that transformers lacks.
    for key in SHAPE_KEYS:
        if key != "n_ctx" and plain.meaning(key) != base.meaning(key):
            raise InputError(
                f'{config.source}: "{key}" is {show(plain.to_dict()[key])}, but PEFT would take '
                f"{show(base.to_dict()[key])} from {name}. Export it as hf."
            )
    if config.per_layer_embd and tokenizer.n_vocab > pretrained.tokenizer.n_vocab:
        raise InputError(
            f"{config.source}: adds tokens, whose per-layer embeddings PEFT's adapters cannot "
            "hold. Export it as hf."
        )
    if weight := other_base_weight(config, weights, pretrained.weights):
        raise InputError(f'{config.source}: its "{weight}" is not that of {name}. {advice}')
    if config.rounds_weights:
        logger.warning(
            "The adapters were trained on a base rounded to %s, which PEFT does not round.",
            config.weight_dtype,
        )
    if not set(tokenizer.eos_ids) <= set(pretrained.tokenizer.eos_ids):
        logger.warning(
            "PEFT stops only at the base's end token. Load the folder as its README.md shows, or "
            "give `generate` the argument eos_token_id=%s.",
            list(tokenizer.eos_ids),
        )
    return base


def _is_named_by(module: str, ending: Any) -> bool:
    """PEFT's settings name a module by the last parts of its dotted path."""
    return f".{module}".endswith(f".{ending}")


def _table_modules(family: Family, theirs: Config, key: str) -> dict[str, str]:
    """Our table for each of their modules. PEFT ties rows by itself, but not whole tables."""
    modules = {next(iter(hf_tensors(family, theirs))).removesuffix(".weight"): "wte"}
    if theirs.no_weight_tie or key == WHOLE:
        modules[_HEAD] = "head" if theirs.no_weight_tie else "wte"
    return modules


def _exported_tables(
    config: Config, weights: Weights, family: Family, theirs: Config
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The settings, and the tensors."""
    merged, ids = merge_adapters(config, weights)[1], config.lora_token_ids
    key = WHOLE if config.train_embeddings else ROWS
    if key == ROWS and not ids:
        return {}, {}
    modules = _table_modules(family, theirs, key)
    values = {
        table: merged.read(table) if key == WHOLE else read_rows(merged, table, ids)
        for table in set(modules.values())
    }
    setting = list(modules) if key == WHOLE else dict.fromkeys(modules, ids)
    tensors = {_TABLE_TENSORS[key].format(x): values[table] for x, table in modules.items()}
    return {key: setting}, tensors


class _StoredTables:
    """What a PEFT folder holds of the token tables: `names` are its tensors, and `ids` its rows."""

    def __init__(self, settings: HfConfig, files: TensorFiles, family: Family, theirs: Config):
        assert theirs.n_vocab is not None
        self._files, self.are_whole = files, bool(settings.raw(WHOLE))
        key = WHOLE if self.are_whole else ROWS
        modules = _table_modules(family, theirs, key)
        found = _trained_tables(settings, list(modules))
        self.names = [_TABLE_TENSORS[key].format(module) for module in found]
        self.ids = sorted({i for ids in found.values() for i in ids})
        sizes = [n for name in self.names for n in files.shapes.get(name, ())[:1] if self.are_whole]
        self.n_vocab = max([theirs.n_vocab, *sizes, *(i + 1 for i in self.ids)])
        self._stored: dict[str, tuple[str, list[int]]] = {}  # By our table: a tensor, and its ids.
        for name, (module, ids) in zip(self.names, found.items(), strict=True):
            shape = (self.n_vocab if self.are_whole else len(ids), theirs.n_embd)
            if files.shapes.get(name) != shape or files.dtypes[name] not in FLOAT_TYPES:
                settings.refuse(key, f'{show(shape)} floats in "{name}"')
            first, _ = self._stored.setdefault(modules[module], (name, ids))
            if first != name and not np.array_equal(files.read(first), files.read(name)):
                settings.refuse(key, "tied tables that are still equal")
        n_new = min(sum(i >= theirs.n_vocab for i in found.get(x, ())) for x in modules)
        if not self.are_whole and n_new < self.n_vocab - theirs.n_vocab:
            settings.refuse(key, "a row in each table for every id that the base lacks")

    def change(self, table: str, base: Weights) -> np.ndarray:
        name, ids = self._stored.get(table, ("", []))
        if self.are_whole:
            return np.asarray(self._files.read(name).astype(np.float32) - base.read(table))
        change = np.zeros((len(self.ids), base.shapes[table][1]), np.float32)
        if ids:
            values = self._files.read(name).astype(np.float32)
            change[np.searchsorted(self.ids, ids)] = values - read_rows(base, table, ids)
        return change


def _trained_tables(settings: HfConfig, modules: list[str]) -> dict[str, list[int]]:
    """The modules that the settings name, each with its rows' ids. A whole table has none."""

    def module(ending: Any) -> str:
        return next((x for x in modules if _is_named_by(x, ending)), "")

    rows = settings.raw(ROWS) or {}
    if whole := settings.raw(WHOLE):
        if rows or not isinstance(whole, list) or set(map(module, whole)) != set(modules):
            settings.refuse(WHOLE, f'both token tables there, and no "{ROWS}"')
        return {name: [] for name in modules}
    found = {module(x): rows[x] for x in rows} if isinstance(rows, dict) else {modules[0]: rows}
    for name, ids in found.items():
        are_ids = isinstance(ids, list) and all(type(i) is int and i >= 0 for i in ids)
        if not name or not are_ids or len(set(ids)) < len(ids):
            settings.refuse(ROWS, f"distinct ids for {' and '.join(modules)}")
    return found
