"""The files that a user's paths, patterns and hub names stand for, and a data set's splits."""

import contextlib
import dataclasses
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from gptmesh import ownership, storage
from gptmesh.config.run_folder import is_claimed, is_starting
from gptmesh.data.readers.containers import JSON_LINES, READERS
from gptmesh.data.readers.formats import ADVICE_BY_SUFFIX, format_suffix, has_rows, is_plain_text
from gptmesh.data.readers.hub import README, declared_splits
from gptmesh.data.token_files import MEGATRON_INDEX, TOKENS
from gptmesh.errors import InputError, setting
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
# NAME:SUBSET:SPLIT
_WITH_CHOICES = re.compile(r"(.*?)(?::([^:/\\]*)(?::([\w.-]+))?)?\Z", re.DOTALL)


@dataclasses.dataclass
class TextFiles:
    """Each file once: in the order given, and by name within a folder or pattern."""

    text: list[str] = dataclasses.field(default_factory=list)  # To train on, or to score.
    validation: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)


class _NoData(InputError):
    """Fatal for a folder that is named, but not for one of several that a pattern matches."""


def find_files(inputs: Inputs, fault_of: FaultOf, to_score: bool = False) -> TextFiles:
    """Of a data set's folder, `text` is the training split or, `to_score`, a held-out one."""
    found = TextFiles()
    for name in _names(inputs):
        place, subset, split = _WITH_CHOICES.findall(name)[0]
        if name.startswith(HUB_PREFIX) or (
            place != name and storage.is_dir(place) and not storage.glob(name)
        ):
            _Folder(place, fault_of, found).add(to_score, subset, split)
        else:
            _add_matches(found, name, fault_of, to_score)
    found.text = _each_once(found.text)
    found.validation = _each_once(found.text + found.validation)[len(found.text) :]
    return found


def files_of_version_1(inputs: Inputs) -> list[str]:
    """The files that a prepared folder of format version 1 was made from: it knew no splits."""
    files: list[str] = []
    for match in (match for name in _names(inputs) for match in _matches(name)):
        files += filter(_is_always_data, _walk(match, set())) if storage.is_dir(match) else [match]
    return _each_once(files)


def split_of(folder: str, path: str) -> str:
    """By the first word that names one, so a folder's name comes before its files' names."""
    words = _BETWEEN_WORDS.split(path.removeprefix(folder).lower())
    return next((_SPLIT_BY_WORD[word] for word in words if word in _SPLIT_BY_WORD), "")


def _names(inputs: Inputs) -> list[str]:
    names = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if not names:
        raise InputError("no input was given. Name a text file, a folder or a pattern.")
    return [os.path.expanduser(name) for name in names]


def _matches(pattern: str) -> list[str]:
    if matches := [x for x in storage.glob(pattern) if not _strays_into_run(x, pattern)]:
        return matches
    is_like_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.:@-]*", pattern) and not _is_data(pattern)
    hint = f" For the Hugging Face hub, give {HUB_PREFIX}{pattern}" if is_like_hub_name else ""
    raise InputError(f"{pattern}: no file has this name or matches it. Check the path.{hint}")


def _add_matches(found: TextFiles, pattern: str, fault_of: FaultOf, to_score: bool) -> None:
    matches = _matches(pattern)
    entered, empty = {posixpath.dirname(x.rstrip("/")) for x in matches}, []
    for match in matches:
        if match.rstrip("/") in entered:  # The pattern takes its files too, so it has no splits.
            found.text += filter(_is_data, _walk(match, set()))
        elif storage.is_dir(match):
            try:
                _Folder(match, fault_of, found).add(to_score)
            except _NoData as fault:
                empty.append(fault)
        elif match.endswith((TOKENS, MEGATRON_INDEX)) and not is_plain_text(match):
            raise _is_token_file(match, pattern)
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
        readme = storage.read_bytes(*self._paths([README])) if README in data else b""
        splits = declared_splits(self._name, readme.decode("utf-8-sig", "replace"), content, subset)
        if not splits:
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
        surprising = [file for file in used if split_of("", file) in unwanted]
        self._note("is not a data set with splits, so all of it is used, also {}.", surprising)

    def _readable(self, data: list[str], content: list[str]) -> list[str]:
        """A JSON, CSV or Arrow file may only describe the data. Its first row tells."""
        doubtful = [file for file in content if not _is_always_data(file)]
        checked = zip(doubtful, map(self._fault_of, self._paths(doubtful)), strict=True)
        faults = {file: fault for file, fault in checked if fault}
        others = [file for file in self._files if not _is_data(file)]
        if len(faults) == len(content):
            for path in (storage.join(self._root, file) for file in others):
                if path.endswith((TOKENS, MEGATRON_INDEX)):
                    raise _NoData(str(_is_token_file(path, posixpath.dirname(path))))
                if advice := ADVICE_BY_SUFFIX.get(format_suffix(path)):
                    raise _NoData(f"{path}: {advice}")
        for file, fault in faults.items():
            if split_of("", file) and len(doubtful) == len(content):
                raise fault
            if len(faults) == len(content):
                raise _NoData(str(fault))
        if not data:
            raise _NoData(
                f"{self._name}: holds 0 text files ({', '.join(_SUFFIXES)}) and {len(others):,} "
                f"others. Name other files by a pattern, such as {storage.join(self._name, '*')}"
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
            fault = (
                f"has {_some(unnamed)} in no split" if unnamed else "has several splits that fit"
            )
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
            told = " ".join(f"{role}: {_some(files)}." for role, files in parts.items() if files)
            self._found.notes.append(f"{self._name}: is a data set with splits. {told}")

    def _paths(self, files: Sequence[str]) -> list[str]:
        if self._hub:
            self._hub.fetch(files)
        return [storage.join(self._root, file) for file in files]

    def _note(self, text: str, files: Sequence[str]) -> None:
        if files:
            self._found.notes.append(f"{self._name}: {text.format(_some(files))}")


def _splits_by_name(files: Sequence[str]) -> dict[str, list[str]]:
    """A text may merely be about training, so texts' own names count only if all name a split."""
    trust_texts = all(split_of("", file) for file in files if not has_rows(file))
    splits: dict[str, list[str]] = {}
    for file in files:
        name = file if trust_texts or has_rows(file) else posixpath.dirname(file)
        splits.setdefault(split_of("", name), []).append(file)
    return splits


def _named_as(role: str, splits: Collection[str]) -> list[str]:
    """The split of that very name, or else those such as "train_sft"."""
    return [role] if role in splits else [split for split in splits if split_of("", split) == role]


def _is_data(path: str) -> bool:
    return format_suffix(path) in _SUFFIXES


def _is_always_data(path: str) -> bool:
    packed_json = format_suffix(path) == ".json" and not path.lower().endswith(".json")
    return packed_json or format_suffix(path) in _ALWAYS_DATA


def _is_token_file(path: str, entry: str) -> InputError:
    return InputError(
        f"{path}: holds token ids, which are read in place and not as text. Give "
        f"{setting('datasets', entry)} {setting('tokenizer', 'NAME')} instead, with the "
        "tokenizer that wrote them, such as gpt2."
    )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if names[3:] else "")


def _each_once(paths: Iterable[str]) -> list[str]:
    files: dict[str, str] = {}
    for path in paths:
        files.setdefault(_identity(path), path)
    return list(files.values())


def _identity(path: str) -> str:
    """The same for every name and link that leads to one file or folder."""
    return path if storage.is_remote(path) else os.path.realpath(path)


def _walk(folder: str, visited: set[str]) -> Iterator[str]:
    if _identity(folder) in visited:
        return
    visited.add(_identity(folder))
    try:
        names = storage.list_dir(folder)
    except OSError as error:
        raise InputError(f"{folder}: cannot be listed ({error.strerror}). Check it.") from None
    for name in names:
        if not name.startswith(".") and name != "__MACOSX" and not _is_a_runs(folder, name):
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
