"""TensorFlow's sessions and their settings, for a process with a given number of mesh devices.

On GPUs, arithmetic is deterministic, and in TF32 only on request. TensorFlow has both as switches
of the whole process. So they are set for the length of each call, and the caller keeps its own.
"""

import threading
from typing import Any

from gptmesh.cluster.gpus import count_gpus
from gptmesh.cluster.machine import threads_per_device, usable_cores
from gptmesh.errors import InputError, for_caller
from gptmesh.runtime import quietly, tf
from gptmesh.tf_private import op_determinism_is_on, set_op_determinism

_lock = threading.Lock()
# Determinism and TF32: the caller's, then those of each call that is running in any thread.
_switches: list[tuple[bool, bool]] = []


def session_settings(n_devices: int) -> tf.compat.v1.ConfigProto:
    gpus = count_gpus()
    if 0 < gpus < n_devices:
        raise InputError(
            f'"mesh_shape" needs {n_devices} devices in this process, which sees {gpus} GPUs. '
            "Use a smaller mesh or more processes, or add "
            f"{for_caller('--gpu_ids none', 'CUDA_VISIBLE_DEVICES=-1')} to use the processor."
        )
    # On the processor, the last device is the host, for "offload".
    counts = {"CPU": 1, "GPU": n_devices} if gpus else {"CPU": n_devices + 1, "GPU": 0}
    settings = tf.compat.v1.ConfigProto(device_count=counts)
    if gpus:
        settings.gpu_options.allow_growth = True
    else:  # The devices share the cores out, and each runs one operation at a time.
        settings.intra_op_parallelism_threads = threads_per_device(n_devices)
        settings.inter_op_parallelism_threads = min(usable_cores(), n_devices)
    settings.use_per_session_threads = settings.allow_soft_placement = True
    # The graph is already fused. Rewriting it slows start-up, and merges what is recomputed.
    settings.graph_options.rewrite_options.disable_meta_optimizer = True
    settings.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return settings


def new_session(
    target: str, graph: tf.Graph, settings: tf.compat.v1.ConfigProto, tf32: bool
) -> tf.compat.v1.Session:
    with quietly():
        if settings.device_count["GPU"]:
            return _GpuSession(target, graph, settings, tf32=tf32)
        return tf.compat.v1.Session(target, graph, settings)


class _GpuSession(tf.compat.v1.Session):
    def __init__(self, *args: Any, tf32: bool) -> None:
        super().__init__(*args)
        # Without determinism, replicas would drift apart, and a resumed run would differ.
        self._own_switches = True, tf32

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with _lock:
            if len(_switches) < 2:
                tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
                _switches[:] = [(op_determinism_is_on(), tf32)]
            _switches.append(self._own_switches)
            _switch_to(*self._own_switches)
        try:
            return super().run(*args, **kwargs)
        finally:
            with _lock:
                del _switches[_switches.index(self._own_switches, 1)]
                _switch_to(*_switches[-1])


def _switch_to(deterministic: bool, tf32: bool) -> None:
    set_op_determinism(deterministic)
    tf.config.experimental.enable_tensor_float_32_execution(tf32)
