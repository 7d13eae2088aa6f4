"""Making what one process asks for, a stop or a save, happen in all at the same step."""

from gptmesh.estimator.hooks.base import Hook
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.mesh.processes import peers


class AgreementHook(Hook):
    """Runs after every hook that may ask, and before the saver."""

    def after_step(self, state: TrainState) -> None:
        if not peers.anyone(state.stop_reason is not None or state.save_requested):
            return
        own = [state.stop_reason, state.signal, state.interrupted, state.save_requested]
        requests = zip(*peers.gather("requests", own), strict=True)
        reason, signal, interrupted, save = (next(filter(None, x), None) for x in requests)
        state.stop_reason, state.signal = reason, signal
        state.interrupted, state.save_requested = bool(interrupted), bool(save)
