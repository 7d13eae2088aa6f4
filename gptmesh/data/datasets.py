"""Resolves `datasets`: prepared folders, dataset configs and token files, of one vocabulary."""

import dataclasses
import functools
import logging
import os
import posixpath
import re
from collections.abc import Sequence
from typing import Any

from gptmesh import storage
from gptmesh.config import Config, read_json_object
from gptmesh.config.schema import check_values
from gptmesh.config.value_types import OptionalId, Path, Size, Switch
from gptmesh.data.manifest import (
    MANIFEST,
    TOKENIZER,
    Manifest,
    RecordFile,
    parse_manifest,
    require_not_unfinished,
)
from gptmesh.data.readers.inputs import split_of
from gptmesh.data.records import read_record
from gptmesh.data.token_files import MEGATRON_INDEX, SUFFIXES, TOKENS, TokenFile, open_token_file
from gptmesh.errors import InputError, option, setting
from gptmesh.text_files import open_input
from gptmesh.tokenizer.loading import BUILT_IN_TOKENIZERS, load_tokenizer
from gptmesh.tokenizer.tokenizer import Tokenizer

_CONFIG_FOLDER = "dataset_configs"
_KEY_TYPES = {
    "path": Path,
    "eval_path": Path,
    "n_vocab": Size,
    "tokenizer_path": Path,
    "tokenizer_is_pretrained": Switch,
    "eos_id": OptionalId,
    "padding_id": OptionalId,
}
_GPT2_EOS_ID = 50256

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Dataset:
    name: str
    origin: str  # The file that describes it.
    train_files: tuple[RecordFile, ...]
    eval_files: tuple[RecordFile, ...]
    tokenizer: str | None = None  # For `load_tokenizer`.
    n_vocab: int | None = None
    eos_id: int | None = None
    bos_id: int | None = None  # Precedes each document, as far as is known.
    manifest: Manifest | None = None  # Of a prepared folder, as are `shape` and `source`.
    shape: str = "text"
    source: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_bare: bool = False  # Token files that no dataset config describes.

    def is_one_stream(self) -> bool:
        """Megatron's files hold documents, and GPT-Neo's records may hold either."""
        files = self.train_files + self.eval_files
        by_kind = {isinstance(file, TokenFile) and not file.documents: file for file in files}
        if len(by_kind) > 1:
            raise InputError(
                f"{by_kind[True].path}: is a stream of ids, unlike {by_kind[False].path}. If its "
                '.idx is missing, restore it. Otherwise give each its own entry in "datasets".'
            )
        return True in by_kind or self.manifest is not None


def find_datasets(config: Config, need_train: bool) -> list[Dataset]:
    """Those of `config.datasets`. Bare token files take their tokenizer from the config."""
    datasets = [find_dataset(ref.name, config.config_dir, need_train) for ref in config.datasets]
    if config.tokenizer not in BUILT_IN_TOKENIZERS:  # "bytes" is only the default.
        return [
            dataclasses.replace(d, tokenizer=config.tokenizer) if d.is_bare else d for d in datasets
        ]
    if datasets and all(d.is_bare for d in datasets) and None in (config.n_vocab, config.eos_id):
        raise InputError(
            f"{datasets[0].origin}: token files do not say which tokenizer wrote them. Name it, "
            f"as in {setting('tokenizer', 'gpt2')}, or give {setting('n_vocab', 'N')} and "
            f"{setting('eos_id', 'N')}."
        )
    return datasets


def reads_bare_token_files(config: Config) -> bool:
    refs, folder = config.datasets, config.config_dir
    return any(find_dataset(ref.name, folder, need_train=False).is_bare for ref in refs)


def absolute_entry(entry: str) -> str:
    """An entry of `datasets` that means the same from any working folder."""
    is_here = os.path.exists(entry) or (not storage.is_remote(entry) and _token_paths(entry))
    return os.path.abspath(entry) if is_here else entry


def find_dataset(entry: str, config_dir: str | None, need_train: bool) -> Dataset:
    """Unless `need_train`, the training files are not looked for."""
    try:
        path = find_description(entry, config_dir)
        if not path.lower().endswith(".json"):
            raise InputError(
                f'{path}: "datasets" takes prepared folders, dataset configs (.json) and token '
                f"files (.bin). Give raw text with {option('data')}, or to `gptmesh prepare`."
            )
    except InputError:
        for base in ("", config_dir or ""):
            if paths := _token_paths(location := _under(base, os.path.expanduser(entry))):
                return _bare_token_files(location, paths, need_train)
        raise
    fields = read_json_object(path)
    if "format_version" in fields:
        return _prepared(parse_manifest(fields, path), path)
    given = {key: value for key, value in fields.items() if value not in (None, "")}
    fields = check_values(given, _KEY_TYPES, path, f"a dataset config has {', '.join(_KEY_TYPES)}.")
    return _from_config(fields, path, need_train)


def find_description(entry: str, config_dir: str | None) -> str:
    """The path of the entry's dataset config or `dataset.json`."""
    entry = os.path.expanduser(entry)
    bases = [base for base in ("", config_dir) if base is not None]
    candidates = [_under(base, entry) for base in bases]
    name = entry.removesuffix(".json") + ".json"
    # GPT-Neo looks under "configs", wherever the model's config lies.
    folders = [storage.join(base, _CONFIG_FOLDER) for base in (*reversed(bases), "configs")]
    named = [_under(folder, name) for folder in folders]
    for location in candidates + named:
        path = storage.join(location, MANIFEST) if storage.is_dir(location) else location
        if storage.exists(path):
            return path
    for folder in filter(storage.is_dir, candidates):
        require_not_unfinished(folder)
        raise InputError(
            f"{folder}: holds {len(storage.list_dir(folder)):,} files and no {MANIFEST}. Make a "
            "folder with `gptmesh prepare`, or name a dataset config for records that you have."
        )
    raise InputError(
        f'"datasets" names "{entry}", but there is no such folder or file, and no {named[0]}. '
        "Check the name, or make the folder with `gptmesh prepare`."
    )


def _prepared(manifest: Manifest, path: str) -> Dataset:
    folder = posixpath.dirname(path)
    files = manifest.train.files_in(folder), manifest.eval.files_in(folder)
    tokenizer = storage.join(folder or ".", TOKENIZER)
    keys = {x: getattr(manifest, x) for x in ("n_vocab", "eos_id", "bos_id", "shape", "source")}
    return Dataset(_short_name(path), path, *files, tokenizer, manifest=manifest, **keys)


def _token_paths(location: str) -> list[str]:
    """The .bin files that a file, a folder, a pattern or Megatron's prefix stands for."""
    if not storage.is_dir(location):
        return _as_token_paths(storage.glob(location) or storage.glob(location + MEGATRON_INDEX))
    names = (name for name in storage.list_dir(location) if not name.startswith("."))
    return _as_token_paths([storage.join(location, name) for name in names])


def _as_token_paths(paths: Sequence[str]) -> list[str]:
    stems = {posixpath.splitext(p)[0] for p in paths if p.endswith(SUFFIXES)}
    return sorted((stem + TOKENS for stem in stems), key=_numbers_by_value)


def _bare_token_files(location: str, paths: Sequence[str], need_train: bool) -> Dataset:
    def named(among: Sequence[str], *splits: str) -> list[str]:
        return [path for path in among if split_of(posixpath.basename(path)) in splits]

    train, validation = named(paths, "train", ""), named(paths, "validation")
    if not named(paths, "train"):  # Then all are trained on. Held-out ones can also be scored.
        train, validation = list(paths), [] if need_train or train else list(paths)
    elif not validation and not storage.is_dir(location):
        folder, name = posixpath.split(location)
        beside = _token_paths(posixpath.join(folder, name.replace("train", "val*")))
        validation = named(beside, "validation")
    train_files = tuple(map(open_token_file, train)) if need_train else ()
    eval_files = tuple(map(open_token_file, validation))
    name = _short_name(posixpath.dirname(paths[0]) or ".")
    return Dataset(name, location, train_files, eval_files, is_bare=True)


def _from_config(fields: dict[str, Any], path: str, need_train: bool) -> Dataset:
    n_vocab, tokenizer = fields.get("n_vocab"), fields.get("tokenizer_path")
    if n_vocab == _GPT2_EOS_ID and (tokenizer == "gpt2" or fields.get("eos_id") == n_vocab):
        logger.warning('%s: "n_vocab" is 50256, one too few for GPT-2\'s ids; using 50257.', path)
        n_vocab += 1
    if tokenizer and not fields.get("tokenizer_is_pretrained"):
        tokenizer = next(iter(_matches(tokenizer, path)), tokenizer)
    train_files = _record_files(fields, "path", path) if need_train else ()
    eval_files, eos_id = _record_files(fields, "eval_path", path), fields.get("eos_id")
    return Dataset(_short_name(path), path, train_files, eval_files, tokenizer, n_vocab, eos_id)


def _record_files(fields: dict[str, Any], key: str, path: str) -> tuple[RecordFile, ...]:
    if key not in fields:
        return ()
    matches = [match for match in _matches(fields[key], path) if not storage.is_dir(match)]
    if not matches:
        raise InputError(
            f'{path}: "{key}" is "{fields[key]}", which matches no file. '
            'Give a pattern such as "data/*.tfrecords".'
        )
    for folder in sorted(set(map(posixpath.dirname, matches))):
        require_not_unfinished(folder or ".")
    if all(match.endswith(SUFFIXES) for match in matches):
        paths = _as_token_paths(matches)
        if not _holds_records(paths[0]):
            return tuple(map(open_token_file, paths))
    return tuple(map(RecordFile, sorted(matches, key=_numbers_by_value)))


def _holds_records(path: str) -> bool:
    """TFRecords may have any suffix, and their checksums tell them apart."""
    with open_input(path) as stream:
        try:
            read_record(stream, path, 0)
        except InputError:
            return False
    return True


def _numbers_by_value(name: str) -> list[str | int]:
    """Sorts "part_2" before "part_10"."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def _matches(pattern: str, config_path: str) -> list[str]:
    """Tries beside the config, beside its `dataset_configs`, then from here, as GPT-Neo does."""
    folder = posixpath.dirname(config_path)
    above, folder_name = posixpath.split(folder)
    pattern = os.path.expanduser(pattern)
    try:
        for base in (folder, above, "") if folder_name == _CONFIG_FOLDER else (folder, ""):
            if matches := storage.glob(_under(base, pattern)):
                return matches
    except OSError as error:
        raise InputError(
            f'{config_path}: "{pattern}" cannot be listed ({error.strerror}). Check the path.'
        ) from None
    return []


def _under(base: str, path: str) -> str:
    if storage.is_remote(path) or os.path.isabs(path):
        return path
    return storage.join(base, path.removeprefix("./"))


def _short_name(path: str) -> str:
    folder, name = posixpath.split(path if storage.is_remote(path) else os.path.abspath(path))
    return posixpath.basename(folder) if name == MANIFEST else posixpath.splitext(name)[0]


class Vocabulary:
    """What the data sets and the config must agree on. A tokenizer is loaded only if needed."""

    def __init__(
        self, datasets: Sequence[Dataset], n_vocab: int | None, eos_id: int | None
    ) -> None:
        """`n_vocab` and `eos_id` are the config's. The data's own come first."""
        self._named = [dataset for dataset in datasets if dataset.tokenizer]
        self._origin = datasets[0].origin
        self._stated_n_vocab, stated_eos_id = (
            _stated(datasets, "n_vocab"),
            _stated(datasets, "eos_id"),
        )
        self._given_eos_id = eos_id if stated_eos_id is None else stated_eos_id
        for other in self._named[1:]:
            is_same = other.tokenizer == self._named[0].tokenizer
            if not is_same and self.tokenizer and not self._load(other).agrees_with(self.tokenizer):
                raise _different_tokenizers(self._named[0], other, "their ids stand for other text")
        self.n_vocab = self._settle("n_vocab", self._stated_n_vocab or n_vocab)
        self.eos_id = self._settle("eos_id", self._given_eos_id)
        if n_vocab is not None and n_vocab < self.n_vocab:
            raise InputError(
                f'{self._origin}: has a vocabulary of {self.n_vocab}, but the config\'s "n_vocab" '
                f"is {n_vocab}. Raise it, or leave it out."
            )
        if eos_id not in (None, self.eos_id):
            raise InputError(
                f'{self._origin}: ends texts with id {self.eos_id}, but the config\'s "eos_id" is '
                f"{eos_id}. Leave it out, or prepare the data with the model's tokenizer."
            )
        if self.eos_id >= self.n_vocab:
            raise InputError(
                f'{self._origin}: "eos_id" is {self.eos_id}, outside the vocabulary of '
                f'{self.n_vocab}. Correct it, or "n_vocab".'
            )

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return self._load(self._named[0]) if self._named else None

    @property
    def n_data_ids(self) -> int:
        """`n_vocab`, without the unused ids that a larger `n_vocab` in the config adds."""
        if self._stated_n_vocab is None and self.tokenizer:
            return min(self.tokenizer.n_vocab, self.n_vocab)
        return self.n_vocab

    def _load(self, dataset: Dataset) -> Tokenizer:
        tokenizer = load_tokenizer(str(dataset.tokenizer), self._given_eos_id)
        if dataset.source.get("tokenizer") not in (None, tokenizer.fingerprint):
            raise InputError(
                f"{dataset.tokenizer}: is not the tokenizer that the data was prepared with. "
                "Restore it, or prepare the data again."
            )
        return tokenizer

    def _settle(self, key: str, given: int | None) -> int:
        if given is not None:
            return given
        if self.tokenizer is None:
            raise InputError(f'{self._origin}: has neither "{key}" nor "tokenizer_path". Add one.')
        return int(getattr(self.tokenizer, key))


def _stated(datasets: Sequence[Dataset], key: str) -> int | None:
    stating = {getattr(d, key): d for d in datasets if getattr(d, key) is not None}
    if len(stating) > 1:
        (a, first), (b, second), *_ = stating.items()
        raise _different_tokenizers(first, second, f'"{key}" is {a} and {b}')
    return next(iter(stating), None)


def _different_tokenizers(first: Dataset, second: Dataset, sign: str) -> InputError:
    return InputError(
        f"{first.origin} and {second.origin} have different tokenizers ({sign}). "
        "Prepare both with the same one."
    )
