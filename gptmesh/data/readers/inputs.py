"""The files that a user's paths, patterns and hub names stand for, and a data set's splits."""

import contextlib
import dataclasses
import itertools
import logging
import os
import posixpath
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence

from gptmesh import ownership, storage
from gptmesh.config.run_folder import is_claimed, is_starting
from gptmesh.data.readers.containers import JSON_LINES, READERS
from gptmesh.data.readers.formats import ADVICE_BY_SUFFIX, format_suffix, has_rows, is_plain_text
from gptmesh.data.readers.hub import (
    HUB_NAME,
    HUB_PREFIX,
    README,
    HubDataset,
    declared_splits,
    declared_subset,
)
from gptmesh.data.token_files import MEGATRON_INDEX, TOKENS
from gptmesh.errors import InputError

Inputs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
FaultOf = Callable[[str], InputError | None]  # Why a file's first row is no document, if so.

_ALWAYS_DATA = (".txt", ".text", ".md", *JSON_LINES, ".parquet", ".tar", ".tgz")
_SUFFIXES = tuple(dict.fromkeys([*_ALWAYS_DATA, *READERS]))
# Hugging Face's words for the splits, and what it lets stand around them in a name.
_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9/\\]+")
_DESCRIPTION = re.compile(r"(readme|license|licence)(\.\w+)?", re.IGNORECASE)
_SAVED_BESIDE_DATA = re.compile(r"(dataset_(dict|infos?)|state)\.json|cache-\w+\.arrow")
_WITH_CHOICES = re.compile(r"(.+?)(?::([^:/\\]*)(?::([\w.-]+))?)?", re.DOTALL)  # NAME:SUBSET:SPLIT

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class TextFiles:
    """Each file once: in the order given, and by name within a folder or pattern."""

    text: list[str] = dataclasses.field(default_factory=list)  # To train on, or to score.
    validation: list[str] = dataclasses.field(default_factory=list)
    # They are logged last, so that input which is refused gets one message.
    notes: list[str] = dataclasses.field(default_factory=list)

    def log_notes(self) -> None:
        for note in dict.fromkeys(self.notes):
            _log.warning("%s", note)


@dataclasses.dataclass(frozen=True)
class _Folder:
    """A local folder, or the place in the cache of a data set on the hub."""

    name: str  # For messages.
    path: str
    files: list[str]
    subset: str = ""
    split: str = ""
    fetch: Callable[[Sequence[str]], None] = lambda paths: None

    @classmethod
    def local(cls, path: str, subset: str = "", split: str = "") -> "_Folder":
        return cls(path, path, list(_walk(path, set())), subset, split)

    def relative(self, path: str) -> str:
        return path.removeprefix(self.path).lstrip("/")


def find_files(inputs: Inputs, fault_of: FaultOf, to_score: bool = False) -> TextFiles:
    """Of a data set's folder, `text` is the training split or, `to_score`, a held-out one."""
    found = TextFiles()
    for name in _names(inputs):
        if folder := _chosen_folder(name, found.notes.append):
            _add_folder(found, folder, fault_of, to_score)
            continue
        for match in _matches(name):
            if storage.is_dir(match):
                _add_folder(found, _Folder.local(match), fault_of, to_score)
            elif match.endswith((TOKENS, MEGATRON_INDEX)) and not is_plain_text(match):
                raise _is_token_file(match, name)
            else:
                found.text.append(match)
    found.text = _each_once(found.text)
    found.validation = _each_once(found.text + found.validation)[len(found.text) :]
    return found


def files_of_version_1(inputs: Inputs) -> list[str]:
    """The files that a prepared folder of format version 1 was made from: it knew no splits."""

    def taken_from(folder: str) -> Iterator[str]:
        return filter(_is_always_data, _walk(folder, set()))

    matches = _matches(inputs)
    return _each_once(p for m in matches for p in (taken_from(m) if storage.is_dir(m) else [m]))


def _names(inputs: Inputs) -> list[str]:
    names = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if not names:
        raise InputError("no input was given. Name a text file, a folder or a pattern.")
    return [os.fspath(name) for name in names]


def _matches(inputs: Inputs) -> Iterator[str]:
    for name in _names(inputs):
        pattern = os.path.expanduser(name)
        if not (matches := [x for x in storage.glob(pattern) if not _strays_into_run(x, pattern)]):
            raise InputError(f"{name}: no file has this name or matches it. Check the path.")
        yield from matches


def _is_a_runs(folder: str, name: str) -> bool:
    """Whether gptmesh keeps this in a run folder. A run may lie in the folder of its own data."""
    with contextlib.suppress(InputError):  # Some other program's config.json.
        if ownership.uses_name(ownership.RUN, name):
            return is_starting(folder) or is_claimed(folder)
    # With `report_to`, W&B keeps text files of each start in the working folder.
    return name == "wandb" and bool(storage.kind(storage.join(folder, name, "latest-run")))


def _strays_into_run(match: str, pattern: str) -> bool:
    """Whether a wildcard has led to a run's own files."""
    parts, named = match.split("/"), pattern.split("/")
    wild = (i for i, part in enumerate(parts) if part not in named)
    return any(_is_a_runs("/".join(parts[:i]) or ".", parts[i]) for i in wild)


def _is_token_file(path: str, entry: str) -> InputError:
    return InputError(
        f"{path}: holds token ids, which are read in place and not as text. Give "
        f"--set {shlex.quote(f'datasets={entry}')} --set tokenizer=NAME instead, with the "
        "tokenizer that wrote them, such as gpt2."
    )


def _chosen_folder(given: str, note: Callable[[str], None]) -> _Folder | None:
    """A hub name, or a folder with a subset or split after its name. A local file comes first."""
    is_forced, parts = given.startswith(HUB_PREFIX), _WITH_CHOICES.fullmatch(given)
    if not parts or (not is_forced and storage.glob(os.path.expanduser(given))):
        return None
    name, subset, split = parts.groups("")
    if not is_forced and storage.is_dir(path := os.path.expanduser(name)):
        return _Folder.local(path, subset, split)
    suffix = format_suffix(name)
    is_path = os.path.exists(name.split("/")[0]) or suffix in (*_SUFFIXES, *ADVICE_BY_SUFFIX)
    if not is_forced and (is_path or not HUB_NAME.fullmatch(name)):
        return None
    hub = HubDataset(name.removeprefix(HUB_PREFIX))
    note(f"{name}: is no local file, and is read from the Hugging Face hub.")
    paths = [storage.join(hub.folder, f) for f in hub.files if not re.search(r"(^|/)\.", f)]
    paths = _without_descriptions(paths)
    data = [path for path in paths if format_suffix(path) in _SUFFIXES]
    rest = [path for path in paths if format_suffix(path) not in _SUFFIXES]
    if all(_SAVED_BESIDE_DATA.fullmatch(_name(path)) for path in data):
        script = next((_name(path) for path in rest if path.endswith(".py")), None)
        held = f"is made by a script ({script}), which is never run" if script else "has no text"
        raise InputError(
            f"{name}: {held}. Choose a data set of files ({', '.join(_SUFFIXES)}), "
            "or download its data and name that."
        )
    if rest:
        note(f"{name}: left out {_some(map(_name, rest))}, by suffix.")
    hub.fetch([storage.join(hub.folder, README)] if README in hub.files else [])
    return _Folder(name, hub.folder, data, subset, split, hub.fetch)


def _add_folder(found: TextFiles, folder: _Folder, fault_of: FaultOf, to_score: bool) -> None:
    subset = declared_subset(storage.join(folder.path, README), folder.name, folder.subset) or {}
    tables = [p for p in _without_descriptions(folder.files) if format_suffix(p) in _SUFFIXES]
    if splits := declared_splits(subset, folder.name, list(map(folder.relative, tables))):
        splits = {key: [storage.join(folder.path, f) for f in fs] for key, fs in splits.items()}
        data = list(dict.fromkeys(itertools.chain(*splits.values())))
        _add_splits(found, folder, splits, data, to_score)
        return
    if subset.get("data_dir"):
        path = storage.join(folder.path, posixpath.normpath(str(subset["data_dir"])))
        files = [file for file in folder.files if file.startswith(path + "/")]
        if not path.endswith("/."):
            folder = dataclasses.replace(folder, path=path, files=files)
    folder.fetch(folder.files)
    _add_undeclared(found, folder, fault_of, to_score)


def _add_undeclared(found: TextFiles, folder: _Folder, fault_of: FaultOf, to_score: bool) -> None:
    """Only the files' names can tell the splits."""
    data = _data_files(folder.path, folder.files, fault_of, found.notes.append)
    content = _without_descriptions(data)
    if (splits := _splits(folder.path, content)) or folder.split:
        _add_splits(found, folder, splits, data, to_score)
        return
    if content and all(map(has_rows, content)) and content != data:
        found.notes.append(f"left out {_some(p for p in data if p not in content)}.")
        data = content
    found.text += data
    held_out = [p for p in data if has_rows(p) and split_of(folder.path, p) not in ("", "train")]
    if held_out and not to_score:
        found.notes.append(
            f"{folder.name}: has no train split, so all of it is trained on, "
            f"also {_some(held_out)}."
        )


def _data_files(
    folder: str, files: Sequence[str], fault_of: FaultOf, note: Callable[[str], None]
) -> list[str]:
    paths = [p for p in files if not _SAVED_BESIDE_DATA.fullmatch(_name(p))]
    data = [path for path in paths if format_suffix(path) in _SUFFIXES]
    others = [path for path in paths if format_suffix(path) not in _SUFFIXES]
    content = _without_descriptions(data)
    # A JSON, CSV or Arrow file may only describe the data. Its first row tells.
    faults = {p: fault for p in content if not _is_always_data(p) and (fault := fault_of(p))}
    if len(faults) == len(content):
        for path in others:
            if path.endswith((TOKENS, MEGATRON_INDEX)):
                raise _is_token_file(path, posixpath.dirname(path))
            if advice := ADVICE_BY_SUFFIX.get(format_suffix(path)):
                raise InputError(f"{path}: {advice}")
    for path, fault in faults.items():
        is_split = split_of(folder, path) and not any(map(_is_always_data, content))
        if is_split or len(faults) == len(content):
            raise fault
    fix = "Name other files by a pattern, such as " + storage.join(folder, "*")
    if not data:
        raise InputError(
            f"{folder}: holds 0 text files ({', '.join(_SUFFIXES)}) and {len(others):,} others. "
            + fix
        )
    if others:
        note(f"left out {len(others):,} file(s) by suffix, such as {others[0]}. {fix}")
    if faults:
        first = next(iter(faults.values()))
        note(f"left out {len(faults):,} file(s) whose first row is no document, such as {first}")
    return [path for path in data if path not in faults]


def _without_descriptions(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if not _DESCRIPTION.fullmatch(_name(path))]


def _splits(folder: str, paths: Sequence[str]) -> dict[str, list[str]]:
    """The files of each split. There are none, unless the folder is a data set's."""
    splits: dict[str, list[str]] = {}
    for path in paths:
        splits.setdefault(split_of(folder, path), []).append(path)
    has_others = bool(splits.pop("", None))

    def is_clearly_a_split(path: str) -> bool:
        """Unlike a book called "the train robbery.txt"."""
        parts = re.split(r"[/\\.]", path.removeprefix(folder).lower())
        return has_rows(path) or any(part in _SPLIT_BY_WORD for part in parts)

    if "train" not in splits:
        return {}
    if has_others and (len(splits) == 1 or not all(map(is_clearly_a_split, splits["train"]))):
        return {}
    return splits


def split_of(folder: str, path: str) -> str:
    """By the first word that names one, so a folder's name comes before its files' names."""
    words = _BETWEEN_WORDS.split(path.removeprefix(folder).lower())
    return next((_SPLIT_BY_WORD[word] for word in words if word in _SPLIT_BY_WORD), "")


def _add_splits(
    found: TextFiles, folder: _Folder, splits: dict[str, list[str]], data: list[str], to_score: bool
) -> None:
    chosen = _chosen_split(folder, list(splits), to_score)
    held_out = [] if to_score else _named_as("validation", [s for s in splits if s != chosen])
    for split in (chosen, *held_out):
        if not splits[split]:
            raise InputError(
                f'{folder.name}: has none of the files that its README gives for "{split}". '
                "Restore them, or name the files themselves."
            )
    text, validation = splits[chosen], splits[held_out[0]] if len(held_out) == 1 else []
    folder.fetch(text + validation)
    found.text += text
    found.validation += validation
    used = {*text, *validation}
    roles = {
        "Scored" if to_score else "Trained on": text,
        "For validation, in place of a share of those": validation,
        "Left out": [path for path in data if path not in used],
    }
    if len(text) < len(data):
        told = (
            f"{role}: {_some(map(folder.relative, paths))}."
            for role, paths in roles.items()
            if paths
        )
        found.notes.append(f"{folder.name}: is a data set with splits. {' '.join(told)}")


def _chosen_split(folder: _Folder, splits: Sequence[str], to_score: bool) -> str:
    if folder.split:
        fitting = [split for split in splits if split == folder.split]
    else:
        roles = ("validation", "test", "train") if to_score else ("train",)
        fitting = next(filter(None, (_named_as(role, splits) for role in roles)), list(splits))
    if len(fitting) == 1:
        return fitting[0]
    if not splits:
        raise InputError(f'{folder.name}: has no splits. Drop ":{folder.split}".')
    fault = f'has no split "{folder.split}"' if folder.split else "has several splits that could do"
    raise InputError(
        f"{folder.name}: {fault}. Choose from {', '.join(splits)}, "
        f"as in {folder.name}:{folder.subset}:{(fitting or splits)[0]}"
    )


def _named_as(role: str, splits: Sequence[str]) -> list[str]:
    """The split of that very name, or else those such as "train_sft"."""
    return [role] if role in splits else [split for split in splits if split_of("", split) == role]


def _is_always_data(path: str) -> bool:
    packed_json = format_suffix(path) == ".json" and not path.lower().endswith(".json")
    return packed_json or format_suffix(path) in _ALWAYS_DATA


def _name(path: str) -> str:
    return posixpath.basename(path)


def _some(paths: Iterable[str]) -> str:
    names = list(paths)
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
