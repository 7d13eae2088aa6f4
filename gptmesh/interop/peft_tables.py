"""What is trained of the token tables, in PEFT's format.

Rows are its `trainable_token_indices`, and whole tables its `modules_to_save`. It stores their
values, where we store the change. AutoPeftModel grows the base's tables to fit the tokenizer.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gptmesh.config import Config
from gptmesh.families.family import Family, HfConfig
from gptmesh.interop.hf_tensors import hf_tensors
from gptmesh.interop.safetensors_files import FLOAT_TYPES, TensorFiles
from gptmesh.model.adapters import merge_adapters
from gptmesh.model.new_rows import read_rows
from gptmesh.model.weights import Weights

ROWS, WHOLE = "trainable_token_indices", "modules_to_save"
_HEAD = "lm_head"  # In every family since transformers 5, whatever its files call it.
_TENSORS = {
    ROWS: "base_model.model.{}.token_adapter.trainable_tokens_delta",
    WHOLE: "base_model.model.{}.weight",
}


def is_named_by(module: str, ending: Any) -> bool:
    """PEFT's settings name a module by the last parts of its dotted path."""
    return f".{module}".endswith(f".{ending}")


def _modules(family: Family, theirs: Config, key: str) -> dict[str, str]:
    """Our table for each of their modules. PEFT ties rows by itself, but not whole tables."""
    modules = {next(iter(hf_tensors(family, theirs))).removesuffix(".weight"): "wte"}
    if theirs.no_weight_tie or key == WHOLE:
        modules[_HEAD] = "head" if theirs.no_weight_tie else "wte"
    return modules


def exported_tables(
    config: Config, weights: Weights, family: Family, theirs: Config
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The settings, and the tensors."""
    merged, ids = merge_adapters(config, weights)[1], config.lora_token_ids
    key = WHOLE if config.train_embeddings else ROWS
    if key == ROWS and not ids:
        return {}, {}
    modules = _modules(family, theirs, key)
    values = {
        table: merged.read(table) if key == WHOLE else read_rows(merged, table, ids)
        for table in set(modules.values())
    }
    setting = list(modules) if key == WHOLE else dict.fromkeys(modules, ids)
    return {key: setting}, {_TENSORS[key].format(x): values[table] for x, table in modules.items()}


class StoredTables:
    """Those of a PEFT folder.

    Attributes:
        names: Their tensors.
        values: Our config's keys.
    """

    def __init__(self, settings: HfConfig, files: TensorFiles, family: Family, theirs: Config):
        assert theirs.n_vocab is not None
        self._files, self._settings = files, settings
        key = WHOLE if settings.raw(WHOLE) else ROWS
        modules = _modules(family, theirs, key)
        # Of each of our tables: the tensor, and its rows' ids unless it is whole.
        self._stored: dict[str, tuple[str, list[int] | None]] = {}
        found = self._whole(modules) if key == WHOLE else self._rows(modules)
        for module, ids in found.items():
            name = _TENSORS[key].format(module)
            shape = files.shapes.get(name, ())
            rows = shape[:1] if ids is None else (len(ids),)
            if shape != (*rows, theirs.n_embd) or files.dtypes[name] not in FLOAT_TYPES:
                settings.refuse(key, f'a table\'s rows in "{name}"')
            first, _ = self._stored.setdefault(modules[module], (name, ids))
            if first != name and not np.array_equal(files.read(first), files.read(name)):
                settings.refuse(key, "tied tables that are still equal")
        self.names = [_TENSORS[key].format(module) for module in found]
        self._ids = sorted({i for _, ids in self._stored.values() for i in ids or ()})
        sizes = {files.shapes[name][0] for name in self.names if key == WHOLE}
        n_vocab = max(theirs.n_vocab, *sizes, *(i + 1 for i in self._ids[-1:]), 0)
        n_new = [sum(i >= theirs.n_vocab for i in found.get(x) or ()) for x in modules]
        if sizes - {n_vocab} or (key == ROWS and min(n_new) < n_vocab - theirs.n_vocab):
            settings.refuse(key, "a row in each table for every id that the base lacks")
        self.n_vocab = n_vocab
        self.values = {
            "n_vocab": n_vocab,
            "lora_token_ids": self._ids,
            "train_embeddings": key == WHOLE,
        }

    def _whole(self, modules: Mapping[str, str]) -> dict[str, list[int] | None]:
        named = self._settings.raw(WHOLE)
        found = [_module(x, modules) for x in named] if isinstance(named, list) else []
        if set(found) != set(modules) or self._settings.raw(ROWS):
            self._settings.refuse(WHOLE, f'both token tables there, and no "{ROWS}"')
        return dict.fromkeys(modules)

    def _rows(self, modules: Mapping[str, str]) -> dict[str, list[int] | None]:
        given = self._settings.raw(ROWS) or {}
        found: dict[str, list[int] | None] = {}
        for name, ids in given.items() if isinstance(given, dict) else [(None, given)]:
            module = next(iter(modules)) if name is None else _module(name, modules)
            are_ids = isinstance(ids, list) and all(type(i) is int and i >= 0 for i in ids)
            if not module or not are_ids or len(set(ids)) < len(ids):
                self._settings.refuse(ROWS, f"distinct ids for {' and '.join(modules)}")
            found[module] = ids
        return found

    def change(self, table: str, base: Weights) -> np.ndarray:
        change = np.zeros((len(self._ids), base.shapes[table][1]), np.float32)
        if table in self._stored:
            name, ids = self._stored[table]
            values = self._files.read(name).astype(np.float32)
            if ids is None:
                return np.asarray(values - base.read(table))
            if ids:
                change[np.searchsorted(self._ids, ids)] = values - read_rows(base, table, ids)
        return change


def _module(ending: Any, modules: Mapping[str, str]) -> str:
    return next((x for x in modules if is_named_by(x, ending)), "")
