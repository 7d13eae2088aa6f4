"""Reporting a run to Weights & Biases or MLflow.

Each library runs in a process of its own (`tracker_process.py`), so that its failures, hangs,
threads and exit handlers cannot reach the run.
"""

import contextlib
import importlib.util
import json
import logging
import os
import queue
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import IO, Any, cast

from gptmesh import ownership, storage
from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.runs import tracker_process
from gptmesh.waiting import waiting

logger = logging.getLogger(__name__)

RUN_ID = "tracker-id.txt"
CLOSING_SECONDS = tracker_process.CLOSING_SECONDS


def require_trackers(config: Config) -> None:
    for name in config.report_to:
        # W&B keeps its files in a folder called "wandb", which Python takes for a package too.
        if not ((spec := importlib.util.find_spec(name)) and spec.origin):
            raise InputError(
                f'{config.source}: "report_to" names {name}, which is not installed. '
                f"Run `pip install 'gptmesh[{name}]'`, or take it out."
            )


class Tracker:
    """Only `close` ever waits for the tracker. A failure gets one warning."""

    def __init__(self, name: str, run: Mapping[str, Any]) -> None:
        self._name, self._warned = name, threading.Lock()
        self._messages: queue.SimpleQueue[Mapping[str, Any]] = queue.SimpleQueue()
        self._process = subprocess.Popen(
            [sys.executable, "-m", tracker_process.__name__, name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the run, which still has figures to send.
        )
        self._messages.put(run)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        threading.Thread(target=self._send, daemon=True).start()

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        if not self._warned.locked():
            self._messages.put({"step": step, "values": dict(values)})

    def finish(self, failed: bool) -> None:
        self._messages.put({"failed": failed})

    def close(self, deadline: float) -> None:
        self._listener.join(max(0, deadline - time.monotonic()))
        if self._listener.is_alive():
            self._warn(f"no answer within {CLOSING_SECONDS:g} seconds of the run's end")
            tracker_process.kill(self._process.pid)
            self._listener.join(1)

    def _send(self) -> None:
        message: Mapping[str, Any] = {}
        # If the process has gone, `_listen` says why.
        with contextlib.suppress(OSError), cast(IO[bytes], self._process.stdin) as pipe:
            while "failed" not in message:
                message = self._messages.get()
                pipe.write(json.dumps(message, default=float).encode() + b"\n")
                pipe.flush()

    def _listen(self) -> None:
        with cast(IO[bytes], self._process.stdout) as pipe:
            for answer in map(json.loads, pipe):
                if "error" in answer:
                    self._warn(answer["error"])
                else:
                    logger.info("Reporting to %s: %s", self._name, answer["place"])
        if status := self._process.wait():
            self._warn(f"its process ended with status {status}")

    def _warn(self, reason: str) -> None:
        if self._warned.acquire(blocking=False):
            _warn(self._name, reason)


@contextlib.contextmanager
def reporting(config: Config, resumed: bool) -> Iterator[list[Tracker]]:
    """The trackers of `report_to`. For the chief alone."""
    trackers: list[Tracker] = []
    failed = True
    for name in dict.fromkeys(config.report_to):
        try:
            run = {
                "run_id": _run_id(config.model_path, resumed or bool(trackers)),
                "name": os.path.basename(os.path.abspath(config.model_path)),
                "config": config.to_dict(),
            }
            trackers.append(Tracker(name, run))
        except OSError as error:
            _warn(name, str(error))
    try:
        yield trackers
        failed = False
    finally:
        for tracker in trackers:
            tracker.finish(failed)
        deadline = time.monotonic() + CLOSING_SECONDS
        for tracker in trackers:
            with waiting("Sending the last figures to a tracker"):
                tracker.close(deadline)


def _run_id(folder: str, keep: bool) -> str:
    """Kept in the run folder, so that a resumed run finds its run in the tracker."""
    path = storage.join(folder, RUN_ID)
    if not (keep and storage.exists(path)):
        ownership.replace(path, uuid.uuid4().hex.encode(), ownership.TRACKER_ID)
    return storage.read_bytes(path).decode(errors="replace").strip()


def _warn(name: str, reason: str) -> None:
    logger.warning(
        "Reporting to %s failed (%s). Training is not affected, and metrics.jsonl has all figures.",
        *(name, reason),
    )
