"""Claiming a run folder without harming what is in it, and finding the data inside it."""

import contextlib
import itertools
import logging
import os
import time
import uuid
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from gptmesh import ownership, storage
from gptmesh.cluster.job import Job
from gptmesh.config import Config, ConfigValues, is_run_folder
from gptmesh.config.run_folder import has_begun, is_claimed, is_starting, last_trained_in
from gptmesh.data import Corpus, open_corpus
from gptmesh.data.manifest import INDEXES, MANIFEST, UNFINISHED
from gptmesh.data.record_index import user_caches
from gptmesh.errors import InputError, option
from gptmesh.runs import checkpoint
from gptmesh.runs.lock import LEASE_FILE, LOCK_FILE, held_leases, is_locked, locked, under_lease
from gptmesh.waiting import waiting

logger = logging.getLogger(__name__)


_PREPARED = ("prepared-text", "prepared-validation", "prepared-prompts")
_PRUNED = ("checkpoints", "best")
_LINKABLE = (*_PRUNED, *_PREPARED)  # They may be links to another disk.
_CLEARED_AT_A_START = ("reference", "best-export")  # So they cannot be links.
_BEFORE_THE_CONFIG = (*_PREPARED, INDEXES, "reference", LOCK_FILE, ownership.CLAIM)
OWNER = ".gptmesh-owner"
SHARING_SECONDS = 10.0  # How long a new file may take to show on another machine.


def text_folder(model_path: str) -> str:
    """Where text given with --data is prepared."""
    return storage.join(model_path, "prepared-text")


def validation_folder(model_path: str) -> str:
    """Where --eval-data is prepared."""
    return storage.join(model_path, "prepared-validation")


def prompts_folder(model_path: str) -> str:
    """Where the rows are kept that the model answers."""
    return storage.join(model_path, "prepared-prompts")


def has_own_validation(model_path: str) -> bool:
    return storage.exists(storage.join(validation_folder(model_path), MANIFEST))


def with_own_text(config: Config) -> Config:
    """If it names no data sets, a copy that names any text prepared inside its run folder."""
    own = text_folder(config.model_path)
    return (
        config.replace(datasets=[own]) if not config.datasets and storage.list_dir(own) else config
    )


def open_run_corpus(config: Config, eval_only: bool = False) -> Corpus:
    """The config's data sets or, without any, the text that was prepared inside the run folder."""
    own = [] if eval_only else [storage.join(config.model_path, INDEXES)]
    validation = validation_folder(config.model_path)
    given = validation if has_own_validation(config.model_path) else None
    return open_corpus(with_own_text(config), [*own, *user_caches()], eval_only, given)


@contextlib.contextmanager
def claimed_by_job(given: ConfigValues, job: Job, new: bool, keep_text: bool) -> Iterator[None]:
    """Every rank enters this. The chief claims the folder, and all must see that same folder."""
    folder = given.model_path
    is_named = lies_in(given.source, storage.join(folder, "config.json")) and is_run_folder(folder)
    with contextlib.ExitStack() as stack:
        with waiting(f"Opening {folder}"):
            claim = claimed(folder, new, keep_text, is_named)
            job.from_chief("the run folder", lambda: stack.enter_context(claim))
            if job.size > 1:
                require_shared(folder, job)
                for path in (storage.join(folder, name) for name in _LINKABLE):
                    if job.anyone(os.path.islink(path) or os.path.ismount(path)):
                        require_shared(path, job)
                lease = job.from_chief("the lease", lambda: held_leases.get(folder))
                if lease and not job.is_chief:
                    stack.enter_context(under_lease(folder, lease))
        yield


def require_shared(folder: str, job: Job) -> None:
    """Each rank must see a new file of the chief's, and the chief a new file of each rank's."""
    cluster, token = job.cluster, job.from_chief("a token", lambda: uuid.uuid4().hex)
    names = [f".shared-{token}-{rank}" for rank in range(cluster.size)]
    own = storage.join(folder, names[cluster.index])
    try:
        job.from_chief("the chief's file", lambda: storage.write_bytes(own, b""))
        missing = _not_appearing(folder, names[:1])
        if not missing and not cluster.is_chief:
            storage.write_bytes(own, b"")
        apart = [rank for rank, x in enumerate(job.gather("who sees it", missing)) if x]
        if not apart:
            missing = job.from_chief("the others' files", lambda: _not_appearing(folder, names))
            apart = [names.index(name) for name in missing]
    finally:
        with contextlib.suppress(OSError):
            ownership.remove(own, ownership.EMPTY)
    if apart:
        raise InputError(
            f"{folder}: is not the same folder in processes 0 ({cluster.hosts[0]}) and {apart[0]} "
            f'({cluster.hosts[apart[0]]}). Set "model_path" to a folder that all machines share.'
        )


def _not_appearing(folder: str, names: Sequence[str]) -> list[str]:
    deadline = time.monotonic() + SHARING_SECONDS
    while True:
        if not storage.is_remote(folder):
            # An NFS client remembers that a name was missing, until it opens the folder above.
            for above in reversed(Path(folder).absolute().parents):
                with contextlib.suppress(OSError):
                    os.scandir(above).close()
        seen = storage.list_dir(folder)
        missing = [name for name in names if name not in seen]
        if not missing or time.monotonic() > deadline:
            return missing
        time.sleep(0.1)


def require_usable(
    folder: str, also: Collection[str] = (), apart_from: Collection[str] = ()
) -> None:
    """A new run needs all its file names free, so that it can later treat them as its own."""
    if storage.kind(folder) and not storage.is_dir(folder):
        what = "a file" if storage.exists(folder) else "a link that leads nowhere"
        raise InputError(f'{folder}: is {what}. Set "model_path" to a folder.')
    if is_claimed(folder):
        require_own_links(folder)
    else:
        names = set(storage.list_dir(folder)) - set(apart_from)
        names -= set(_BEFORE_THE_CONFIG if is_starting(folder) else ())
        taken = sorted(name for name in names if name in also or _is_taken(folder, name))
        if taken and not is_claimed(folder):  # Another trainer may have begun meanwhile.
            raise InputError(
                f'{folder}: holds "{taken[0]}", and is not a gptmesh run. Choose another '
                '"model_path"; `gptmesh import` turns other checkpoints into a run.'
            )
    # A run can do without a log whose name the user has taken since.
    needed = {name: x for name, x in ownership.RUN.items() if name not in ownership.LOGS}
    ownership.require_own_files(folder, needed)


def _is_taken(folder: str, name: str) -> bool:
    path = storage.join(folder, name)
    if not ownership.uses_name(ownership.RUN, name) or LEASE_FILE.fullmatch(name):
        return False
    if name in _CLEARED_AT_A_START and storage.kind(path) == "link":
        return True
    return not storage.is_dir(path) or bool(set(storage.list_dir(path)) - {OWNER})


@contextlib.contextmanager
def claimed(folder: str, new: bool, keep_text: bool, is_named: bool = False) -> Iterator[None]:
    """Holds the folder's lock. `new` moves its run aside, and back if the new one never starts.

    `is_named` says that the user gave this folder as MODEL, so it may hold a config.json already.
    """
    aside = _move_aside(folder) if new and is_claimed(folder) else None
    # A file called "checkpoint" marks TensorFlow's checkpoints.
    require_usable(folder, also=["checkpoint"], apart_from=["config.json"] * is_named)
    existed, claim = storage.exists(folder), storage.join(folder, ownership.CLAIM)
    try:
        if not is_claimed(folder):
            storage.make_dirs(folder)
            storage.open_binary(claim, "wb").close()
        with locked(folder):
            if aside and keep_text and storage.list_dir(text_folder(aside)):
                _copy_prepared(text_folder(aside), text_folder(folder))
            if aside and keep_text and has_own_validation(aside):
                _copy_prepared(validation_folder(aside), validation_folder(folder))
            if aside and keep_text:
                _copy_prompts(prompts_folder(aside), prompts_folder(folder))
            yield
    except BaseException:
        with contextlib.suppress(OSError, InputError):  # The first error is the one to report.
            _leave(folder, aside, existed)
        raise
    _leave(folder, None, existed)


def settle_claim(folder: str) -> None:
    """Removes the claim file once the run's logs or checkpoints show that the folder is a run."""
    if has_begun(folder):
        ownership.remove(storage.join(folder, ownership.CLAIM), ownership.EMPTY)


def _leave(folder: str, aside: str | None, existed: bool) -> None:
    """Tidies up after a run that never started."""
    if is_locked(folder):
        return
    if is_run_folder(folder):
        settle_claim(folder)
        return
    if aside:
        run = _behind_link(folder)
        ownership.remove(run, ownership.RUN)
        _move_run(aside, run)
        logger.info("Moved it back.")
        return
    # Prepared text stays for the next attempt, with the claim file that marks it as ours.
    if not any(_is_taken(folder, x) for x in storage.list_dir(folder) if x != ownership.CLAIM):
        ownership.remove(storage.join(folder, ownership.CLAIM), ownership.EMPTY)
    if not existed:
        ownership.remove(folder, {})


def _copy_prepared(source: str, target: str) -> None:
    """Marked as unfinished meanwhile, so that what a kill leaves is prepared again."""
    flag = storage.join(target, UNFINISHED)
    storage.make_dirs(target)
    storage.write_bytes(flag, b"")
    for name in sorted(storage.list_dir(source), key=lambda name: name == MANIFEST):
        if ownership.uses_name(ownership.PREPARED, name):
            storage.copy(storage.join(source, name), storage.join(target, name))
    ownership.remove(flag, ownership.EMPTY)


def _copy_prompts(source: str, target: str) -> None:
    """The validation rows go first, so that a kill cannot leave a run that trains without them."""
    for name in sorted(storage.list_dir(source), reverse=True):
        if ownership.uses_name(ownership.PROMPTS, name):
            storage.make_dirs(target)
            content = storage.read_bytes(storage.join(source, name))
            storage.write_bytes(storage.join(target, name), content)


def _behind_link(folder: str) -> str:
    """The real path if `folder` is a link, "." or "..", since those cannot be renamed."""
    local, folder = storage.on_disk(folder), folder.rstrip("/")
    is_indirect = storage.kind(folder) == "link" or os.path.basename(folder) in (".", "..")
    return os.path.realpath(local) if local and is_indirect else folder


def _move_aside(folder: str) -> str:
    run, local, flag = _behind_link(folder), storage.on_disk(folder), option("new", True)
    if local is None and "/" not in run.partition("://")[2]:
        raise InputError(f"{folder}: is a whole bucket, which {flag} cannot move. Choose a folder.")
    if local and (lies_in(os.getcwd(), folder) or os.path.ismount(os.path.realpath(local))):
        raise InputError(
            f"{folder}: {flag} moves the whole run folder aside, and cannot move the working "
            'folder or a mount point. Set "model_path" to a new folder.'
        )
    aside = next(x for n in itertools.count(1) if not storage.kind(x := f"{run}.old-{n}"))
    _move_run(run, aside)
    if run != folder.rstrip("/"):  # The link must lead somewhere.
        storage.make_dirs(run)
    logger.info("Moved the earlier run to %s.", aside)
    return aside


def _move_run(source: str, target: str) -> None:
    if storage.on_disk(source):
        with locked(source):  # Refuses a run that is being trained.
            pass
        ownership.move(source, target)
        return
    with locked(source):
        claim = storage.join(source, ownership.CLAIM)
        names = [name for name in storage.list_dir(source) if name != ownership.CLAIM]
        names = [name for name in names if not LEASE_FILE.fullmatch(name)]
        names.sort(key=lambda name: name == "config.json")  # It makes a folder a run.
        storage.write_bytes(claim, b"")  # So that what a kill leaves is still known as a run.
        ownership.move_files(source, target, names, (MANIFEST, checkpoint.MANIFEST))
        ownership.remove(claim, ownership.EMPTY)
    ownership.remove(source, {})


def lies_in(path: str, folder: str) -> bool:
    """Whether `path` is the folder or something in it, by whatever links either is named."""
    return storage.join(_real(path), "").startswith(storage.join(_real(folder), ""))


def _real(path: str) -> str:
    return os.path.realpath(local) if (local := storage.on_disk(path)) else path


def _identity(folder: str) -> dict[str, str | int]:
    """A renamed folder keeps its inode, and one that is restored keeps its path."""
    return {"real_path": _real(folder), "inode": os.stat(_real(folder)).st_ino}


def note_owner(folder: str) -> None:
    """Says behind each link to another disk which run folder it belongs to.

    A copy of the run has copies of the links, through which it would prune the original's files.
    """
    for link in (storage.join(folder, name) for name in _PRUNED):
        if storage.kind(link) == "link":
            content = storage.json_bytes(_identity(folder))
            ownership.replace(storage.join(link, OWNER), content, ownership.OWNER_NOTE)


def require_own_links(folder: str) -> None:
    advice = "Put a copy of that folder in the link's place"
    for name in _LINKABLE:
        if storage.kind(link := storage.join(folder, name)) != "link":
            continue
        note = storage.join(link, OWNER)
        if ownership.is_own(note, ownership.OWNER_NOTE):
            owner = storage.read_json(note)
            if not any(owner.get(key) == value for key, value in _identity(folder).items()):
                raise InputError(
                    f"{link}: is a link to the files of another run, last seen at "
                    f"{owner['real_path']}. {advice} or, if that run is this one, delete {note}."
                )
            continue
        original = last_trained_in(folder)  # The link may be newer than the run's last start.
        if _real(original) != _real(folder) and lies_in(link, storage.join(original, name)):
            raise InputError(
                f"{link}: is a link to the files of another run, {original}. {advice}."
            )
