"""Stopping a job whose processes no longer hold the same weights."""

import zlib

import numpy as np

from gptmesh.errors import RunError
from gptmesh.estimator.hooks.base import Hook, paused
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.mesh.processes import peers


class ReplicaHook(Hook):
    """Compares on its period, and before the save that ends the run."""

    def after_step(self, state: TrainState) -> None:
        if state.step % state.config.compare_replicas_every == 0 or state.finished:
            with paused(state):
                require_equal_replicas(state)


def require_equal_replicas(state: TrainState) -> None:
    """Whatever stores weights calls this first, since it takes slices from several replicas.

    Only a step changes the weights, so the first call after each answers for the others.
    """
    if peers.cluster().size == 1 or state.replicas_found_equal:
        return
    own = [
        (name, str(region), zlib.crc32(np.ravel(value).data))
        for name, region, value in state.replicated_weights()
    ]
    first_seen: dict[tuple[str, str], tuple[int, int]] = {}
    for process, checksums in enumerate(peers.gather("checksums", own)):
        for name, region, checksum in checksums:
            holder, expected = first_seen.setdefault((name, region), (process, checksum))
            if checksum != expected:
                raise RunError(
                    f"step {state.step}: processes {holder} and {process} hold different "
                    f'values of "{name}". Check that their machines are sound and of one '
                    "kind, and train again from the last checkpoint."
                )
    state.replicas_found_equal = True
