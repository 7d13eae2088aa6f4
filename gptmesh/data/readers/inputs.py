"""The files that a user's paths, patterns and hub names stand for, and a data set's splits."""

import contextlib
import dataclasses
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from gptmesh import ownership, storage
from gptmesh.config.run_folder import is_claimed, is_starting
from gptmesh.data.readers.containers import (
    JSON_LINES,
    READERS,
    Source,
    Table,
    format_suffix,
    has_rows,
    is_hidden,
)
from gptmesh.errors import InputError
from gptmesh.hub import HUB_PREFIX, HubDataset

Inputs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
FaultOf = Callable[[str], InputError | None]  # The error in a file's first row, if any.

_ALWAYS_DATA = (".txt", ".text", ".md", *JSON_LINES, ".parquet", ".tar", ".tgz")
_SUFFIXES = tuple(dict.fromkeys([*_ALWAYS_DATA, *READERS]))
# Hugging Face's words for the splits, and what it lets stand around them in a name.
_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9/\\]+")
_DESCRIPTION = re.compile(r"(^|/)(readme|license|licence)(\.\w+)?$", re.IGNORECASE)
# Hidden files, and those that `datasets` saves beside its data.
_NEVER_DATA = re.compile(r"(^|/)(\.|((dataset_(dict|infos?)|state)\.json|cache-\w+\.arrow)$)")
_README = "README.md"
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
# NAME:SUBSET:SPLIT
_WITH_CHOICES = re.compile(r"(.*?)(?::([^:/\\]*)(?::([\w.-]+))?)?\Z", re.DOTALL)


@dataclasses.dataclass
class TextFiles:
    """Each file once: in the order given, and by name within a folder or pattern."""

    text: list[Source] = dataclasses.field(default_factory=list)  # To train on, or to score.
    validation: list[Source] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)


class _NoData(InputError):
    """Fatal for a folder that is named, but not for one of several that a pattern matches."""


def find_files(data: Inputs | Sequence[Source], fault_of: FaultOf, to_score: bool) -> TextFiles:
    """Of a data set's folder, `text` is the training split or, `to_score`, a held-out one."""
    found = TextFiles()
    if not (inputs := [data] if isinstance(data, str | os.PathLike) else data):
        raise InputError("no input was given. Name a text file, a folder or a pattern.")
    for given in inputs:
        if isinstance(given, Table):
            found.text.append(given)
            continue
        place, subset, split = _WITH_CHOICES.findall(name := os.path.expanduser(given))[0]
        if name.startswith(HUB_PREFIX) or (
            place != name and storage.is_dir(place) and not storage.glob(name)
        ):
            _Folder(place, fault_of, found).add(to_score, subset, split)
        else:
            _add_matches(found, name, fault_of, to_score)
    seen: set[str] = set()
    found.text = [path for path in found.text if _is_new(str(path), seen)]
    found.validation = [path for path in found.validation if _is_new(str(path), seen)]
    return found


def files_of_version_1(data: Inputs | Sequence[Source]) -> TextFiles:
    """The files that a prepared folder of format version 1 was made from: it knew no splits."""
    names = [data] if isinstance(data, str | os.PathLike) else data
    files: list[Source] = [name for name in names if isinstance(name, Table)]
    for pattern in (os.path.expanduser(name) for name in names if not isinstance(name, Table)):
        for match in _matches(pattern):
            is_folder = storage.is_dir(match)
            files += (
                [x for x in _walk(match, set()) if _is_always_data(x)] if is_folder else [match]
            )
    if not files:
        raise InputError(f"{some_of(list(map(str, names)))}: holds no text. Check the path.")
    seen: set[str] = set()
    return TextFiles([path for path in files if _is_new(str(path), seen)])


def split_of(path: str) -> str:
    """By the first word that names one, so a folder's name comes before its files' names."""
    words = _BETWEEN_WORDS.split(path.lower())
    return next((_SPLIT_BY_WORD[word] for word in words if word in _SPLIT_BY_WORD), "")


def some_of(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def _matches(pattern: str) -> list[str]:
    if not (matches := [x for x in storage.glob(pattern) if not _strays_into_run(x, pattern)]):
        may_be_on_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.:@-]*", pattern) and not _is_data(pattern)
        hint = f" For the Hugging Face hub, give {HUB_PREFIX}{pattern}" if may_be_on_hub else ""
        raise InputError(f"{pattern}: no file has this name or matches it. Check the path.{hint}")
    return matches


def _add_matches(found: TextFiles, pattern: str, fault_of: FaultOf, to_score: bool) -> None:
    matches = _matches(pattern)
    entered, empty = {posixpath.dirname(x.rstrip("/")) for x in matches}, []
    for match in matches:
        if match.rstrip("/") in entered:  # The pattern takes its files too, so it has no splits.
            found.text += [path for path in _walk(match, set()) if _is_data(path)]
        elif storage.is_dir(match):
            try:
                _Folder(match, fault_of, found).add(to_score)
            except _NoData as fault:
                empty.append(fault)
        else:
            found.text.append(match)
    if empty and len(empty) == sum(match.rstrip("/") not in entered for match in matches):
        raise empty[0]
    found.notes += [f"left out a folder that {pattern} matches. {fault}" for fault in empty]


class _Folder:
    """A folder, or a data set on the hub. Its files are named relative to it."""

    def __init__(self, name: str, fault_of: FaultOf, found: TextFiles) -> None:
        self._name, self._fault_of, self._found = name, fault_of, found
        self._hub = hub = HubDataset(name) if name.startswith(HUB_PREFIX) else None
        self._root = hub.folder if hub else name
        files = hub.files if hub else [x.removeprefix(name).lstrip("/") for x in _walk(name, set())]
        self._files = [file for file in files if not _NEVER_DATA.search(file)]

    def add(self, to_score: bool, subset: str = "", split: str = "") -> None:
        data = list(filter(_is_data, self._files))
        content = [file for file in data if not _DESCRIPTION.search(file)]
        if self._hub and not content:
            raise InputError(
                f"{self._name}: has no files of text or rows, and a script is never run. "
                "Download its data, and name that."
            )
        readme = storage.read_bytes(*self._paths([_README])) if _README in data else b""
        if not (splits := _declared_splits(self._name, readme, content, subset)):
            data = self._readable(data, content)
            content = [file for file in data if not _DESCRIPTION.search(file)]
            splits = _splits_by_name(content)
            if not split and ("train" not in splits or set(splits) == {"train", ""}):
                splits = {}  # Nothing is held out from training.
        if splits or split:
            self._add_splits(splits, data, to_score, subset, split)
            return
        # Among texts, a README is one more text.
        used = content if self._hub or (content and all(map(has_rows, content))) else data
        self._found.text += self._paths(used)
        self._note("left out {}.", sorted(set(data) - set(used)))
        unwanted = ("train",) if to_score else ("validation", "test")
        surprising = [file for file in used if split_of(file) in unwanted]
        self._note("is not a data set with splits, so all of it is used, also {}.", surprising)

    def _readable(self, data: list[str], content: list[str]) -> list[str]:
        """A JSON, CSV or Arrow file may only describe the data. Its first row tells."""
        doubtful = [file for file in content if not _is_always_data(file)]
        checked = zip(doubtful, map(self._fault_of, self._paths(doubtful)), strict=True)
        faults = {file: fault for file, fault in checked if fault}
        others = [file for file in self._files if not _is_data(file)]
        for file, fault in faults.items():
            if split_of(file) and len(doubtful) == len(content):
                raise fault
            if len(faults) == len(content):
                raise _NoData(str(fault))
        if not content and (others or not data):  # A README beside other files is about those.
            raise _NoData(
                f"{self._name}: holds 0 text files ({', '.join(_SUFFIXES)}), only "
                f"[{some_of(self._files)}]. A pattern takes files of any suffix."
            )
        self._note("left out {} by suffix. A pattern takes files of any suffix.", others)
        self._note("left out what starts with no document: {}", list(map(str, faults.values())))
        return [file for file in data if file not in faults]

    def _add_splits(
        self, splits: dict[str, list[str]], data: list[str], to_score: bool, subset: str, split: str
    ) -> None:
        unnamed = splits.pop("", [])
        roles = ("validation", "test", "train") if to_score else ("train",)
        fitting = next(filter(None, (_named_as(role, splits) for role in roles)), list(splits))
        if not splits:
            raise InputError(f'{self._name}: has no splits. Drop ":{split}".')
        if split not in splits and (split or unnamed or len(fitting) > 1):
            fault = f"has {some_of(unnamed)} in no split" if unnamed else "several splits fit"
            fault = f'has no split "{split}"' if split else fault
            raise InputError(
                f"{self._name}: {fault}. Choose from {', '.join(splits)}, as in "
                f"{self._name}:{subset}:{fitting[0]}, or name the files to use."
            )
        text = splits.pop(split or fitting[0])
        held_out = [] if to_score else _named_as("validation", splits)
        validation = splits[held_out[0]] if len(held_out) == 1 else []
        self._found.text += self._paths(text)
        self._found.validation += self._paths(validation)
        parts = {
            "Scored" if to_score else "Trained on": text,
            "For validation, in place of a share of those": validation,
            "Left out": sorted(set(data) - {*text, *validation}),
        }
        if len(text) < len(data):
            told = " ".join(f"{role}: {some_of(files)}." for role, files in parts.items() if files)
            self._found.notes.append(f"{self._name}: is a data set with splits. {told}")

    def _paths(self, files: Sequence[str]) -> list[str]:
        if self._hub:
            self._hub.fetch(files)
        return [storage.join(self._root, file) for file in files]

    def _note(self, text: str, files: Sequence[str]) -> None:
        if files:
            self._found.notes.append(f"{self._name}: {text.format(some_of(files))}")


def _declared_splits(
    name: str, readme: bytes, files: list[str], subset: str
) -> dict[str, list[str]]:
    """Which of `files` each split of the subset has. Empty if the README has no `configs`."""
    header = _FRONT_MATTER.match(readme.decode("utf-8-sig", "replace"))
    if not header or not re.search(r"^configs:", header[1], re.MULTILINE):
        if subset:
            raise InputError(f'{name}: its README declares no subsets. Drop ":{subset}".')
        return {}
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{name}: its README declares subsets and splits, which the datasets library reads. "
            "Run `pip install 'gptmesh[datasets]'`."
        ) from None
    # The library is shown empty files of the same names. So it downloads nothing, finds no script
    # to run, and gives the same answer offline.
    with tempfile.TemporaryDirectory() as scratch:
        copy = os.path.join(os.path.realpath(scratch), "data")
        by_path = {f"{copy}/{file}": file for file in [*files, _README]}
        for path in map(Path, by_path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(header[0] + "\n" if path.name == _README else "", "utf-8")
        try:
            subsets = datasets.get_dataset_config_names(copy)
            chosen = subset or datasets.get_dataset_default_config_name(copy)
            if chosen in subsets:
                builder = datasets.load_dataset_builder(copy, chosen, cache_dir=scratch)
                splits = builder.config.data_files.items()
                if empty := [str(split) for split, paths in splits if not paths]:
                    raise FileNotFoundError(f'no file is in the split "{empty[0]}"')
                return {str(split): [by_path[x] for x in paths] for split, paths in splits}
        except Exception as error:  # A bad README raises errors of many types.
            cause = " ".join(str(error).replace(copy, name).split())[:300]
            raise InputError(
                f'{name}: the "configs" in its README cannot be followed ({cause}). Correct them, '
                "or name the files themselves."
            ) from None
    fault = f'has no subset "{subset}"' if subset else "has several subsets"
    listed = some_of(subsets, 30)
    raise InputError(f"{name}: {fault}. Choose from {listed}, as in {name}:{subsets[0]}")


def _splits_by_name(files: Sequence[str]) -> dict[str, list[str]]:
    """A text may merely be about training, so texts' own names count only if all name a split."""
    trust_texts = all(split_of(file) for file in files if not has_rows(file))
    splits: dict[str, list[str]] = {}
    for file in files:
        name = file if trust_texts or has_rows(file) else posixpath.dirname(file)
        splits.setdefault(split_of(name), []).append(file)
    return splits


def _named_as(role: str, splits: Collection[str]) -> list[str]:
    """The split of that very name, or else those such as "train_sft"."""
    return [role] if role in splits else [split for split in splits if split_of(split) == role]


def _is_data(path: str) -> bool:
    return format_suffix(path) in _SUFFIXES


def _is_always_data(path: str) -> bool:
    packed_json = format_suffix(path) == ".json" and not path.lower().endswith(".json")
    return packed_json or format_suffix(path) in _ALWAYS_DATA


def _is_new(path: str, seen: set[str]) -> bool:
    """False for a name or link that leads to a file or folder in `seen`, which it then joins."""
    n_before = len(seen)
    seen.add(path if storage.is_remote(path) else os.path.realpath(path))
    return len(seen) > n_before


def _walk(folder: str, visited: set[str]) -> Iterator[str]:
    try:
        names = storage.list_dir(folder) if _is_new(folder, visited) else []
    except OSError as error:
        raise InputError(f"{folder}: cannot be listed ({error.strerror}). Check it.") from None
    for name in names:
        if not is_hidden(name) and not _is_a_runs(folder, name):
            path = storage.join(folder, name)
            yield from _walk(path, visited) if storage.is_dir(path) else [path]


def _is_a_runs(folder: str, name: str) -> bool:
    """Whether gptmesh keeps this in a run folder. A run may lie in the folder of its own data."""
    with contextlib.suppress(InputError):  # Some other program's config.json.
        if ownership.uses_name(ownership.RUN, name):
            return is_starting(folder) or is_claimed(folder)
    # With `report_to`, W&B keeps text files of each start in the working folder.
    return name == "wandb" and bool(storage.kind(storage.join(folder, name, "latest-run")))


def _strays_into_run(match: str, pattern: str) -> bool:
    """Whether a wildcard matched one of a run folder's own files."""
    parts, named = match.split("/"), pattern.split("/")
    wild = (i for i, part in enumerate(parts) if part not in named)
    return any(_is_a_runs("/".join(parts[:i]) or ".", parts[i]) for i in wild)
