"""Noticing that another process has died, which a collective would wait for without end."""

import logging
import math
import os
import sys
import threading
import time

import grpc

from gptmesh.errors import RunError
from gptmesh.mesh.processes.cluster import Cluster

logger = logging.getLogger(__name__)

JOIN_SECONDS, _QUIET_SECONDS = 300, 30
_POLL_SECONDS, _ANSWER_SECONDS, _MISSES = 1.0, 12.0, 3
_SILENCE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 500),
]


class Watchdog:
    """The chief watches all the others, and they watch the chief."""

    def __init__(self, cluster: Cluster) -> None:
        self.armed = False
        self._addresses = cluster.addresses
        # The server's network threads answer this, even while all the others are computing.
        self._probes = {
            index: grpc.insecure_channel(cluster.addresses[index], _OPTIONS).unary_unary(
                "/grpc.health.v1.Health/Check"
            )
            for index in (range(1, cluster.size) if cluster.is_chief else [0])
        }

    def start(self, patience: float = JOIN_SECONDS) -> None:
        """Waits until the others are there."""
        deadline, tell_at = (time.monotonic() + wait for wait in (patience, _QUIET_SECONDS))
        while silent := self._silent():
            if time.monotonic() > tell_at:
                tell_at = math.inf
                logger.warning(
                    "Waiting for %s. To run alone, unset TF_CONFIG and SLURM_STEP_NUM_TASKS.",
                    self._name(silent[0]),
                )
            if time.monotonic() > deadline:
                raise RunError(
                    f"{self._name(silent[0])} has not answered in {patience:.0f} s. "
                    "Check that it was started, and that its port can be reached."
                )
            time.sleep(0.1)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def _watch(self) -> None:
        misses = 0
        while True:
            time.sleep(_POLL_SECONDS)
            silent = self._silent() if self.armed else []
            misses = misses + 1 if silent else 0
            if misses >= _MISSES and self.armed:
                print(f"error: {lost(self._name(silent[0]))}", file=sys.stderr, flush=True)
                os._exit(1)  # The main thread is inside TensorFlow, where nothing can reach it.

    def _silent(self) -> list[int]:
        calls = {i: probe.future(b"", timeout=_ANSWER_SECONDS) for i, probe in self._probes.items()}
        return [index for index, call in calls.items() if call.code() in _SILENCE]

    def _name(self, index: int) -> str:
        return f"process {index} ({self._addresses[index]})"


def lost(who: str) -> RunError:
    return RunError(f"{who} has stopped. Start the job again: it goes on from its last checkpoint.")
