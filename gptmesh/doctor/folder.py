"""Whether every process can write to a folder, sees the others' files, and respects its lock."""

import contextlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

from gptmesh import ownership, storage
from gptmesh.cluster.job import Job
from gptmesh.doctor.findings import Finding, of_all_processes
from gptmesh.errors import InputError
from gptmesh.runs.folder import require_shared
from gptmesh.runs.lock import FolderInUse, locked


def check_folder(job: Job, folder: str) -> Finding:
    """Works in a new subfolder, so a run that is training in `folder` is not disturbed."""
    name = job.from_chief("a name", lambda: f".doctor-{uuid.uuid4().hex}")
    scratch = storage.join(folder, name)
    path = Path(folder).absolute()
    made = (
        []
        if storage.is_remote(folder)
        else [x for x in (path, *path.parents) if not os.path.lexists(x)]
    )
    job.anyone(False)  # Nobody makes a folder until all have seen which were there.
    with contextlib.ExitStack() as held:

        def write() -> None:
            storage.make_dirs(scratch)
            storage.write_bytes(storage.join(scratch, str(job.rank)), b"gptmesh")

        def share() -> None:
            if job.size > 1:
                require_shared(folder, job)

        def lock() -> None:
            if job.is_chief:
                held.enter_context(locked(scratch))

        def lock_again() -> None:
            with contextlib.suppress(FolderInUse), locked(scratch):
                raise InputError(f"{folder}: its lock was granted twice, so two runs could mix")

        for step in (write, share, lock, lock_again):
            if problems := of_all_processes(job, _problems_of(step, folder)):
                break
    with job.chief_first():  # The others find something only if the folder is not shared.
        _remove(scratch, made)
    shared = f", shared by {job.size} processes" if job.size > 1 else ""
    return Finding(
        f"{folder} is writable{shared} and lockable",
        problems,
        "Give --folder one that all machines can write to, on a file system with working locks.",
    )


def _problems_of(step: Callable[[], None], folder: str) -> list[str]:
    try:
        step()
    except InputError as error:
        return [str(error)]
    except OSError as error:
        return [f"{folder}: cannot be written to ({error.strerror or error})"]
    return []


def _remove(scratch: str, made: list[Path]) -> None:
    with contextlib.suppress(OSError):
        ownership.remove(scratch, ownership.SCRATCH)
        for path in made:
            ownership.remove(str(path), {})
