"""TensorFlow's settings for a process with a given number of mesh devices."""

from gptmesh.cluster.gpus import count_gpus
from gptmesh.cluster.machine import threads_per_device, usable_cores
from gptmesh.errors import InputError, for_caller
from gptmesh.runtime import tf


def session_settings(n_devices: int) -> tf.compat.v1.ConfigProto:
    gpus = count_gpus()
    if 0 < gpus < n_devices:
        raise InputError(
            f'"mesh_shape" needs {n_devices} devices in this process, which sees {gpus} GPUs. '
            "Use a smaller mesh or more processes, or add "
            f"{for_caller('--gpu_ids none', 'CUDA_VISIBLE_DEVICES=-1')} to use the processor."
        )
    settings = _for_gpus(n_devices) if gpus else _for_cpus(n_devices)
    settings.use_per_session_threads = settings.allow_soft_placement = True
    # The graph is already fused. Rewriting it slows start-up, and merges what is recomputed.
    settings.graph_options.rewrite_options.disable_meta_optimizer = True
    settings.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return settings


def _for_cpus(n_devices: int) -> tf.compat.v1.ConfigProto:
    """Shares the cores out among the devices, each of which runs one operation at a time."""
    return tf.compat.v1.ConfigProto(
        device_count={"CPU": n_devices + 1, "GPU": 0},  # The last is the host, for "offload".
        intra_op_parallelism_threads=threads_per_device(n_devices),
        inter_op_parallelism_threads=min(usable_cores(), n_devices),
    )


def _for_gpus(n_devices: int) -> tf.compat.v1.ConfigProto:
    settings = tf.compat.v1.ConfigProto(device_count={"CPU": 1, "GPU": n_devices})
    settings.gpu_options.allow_growth = True
    return settings
