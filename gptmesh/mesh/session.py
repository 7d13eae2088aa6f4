"""Session settings for a mesh of logical CPU devices."""

from gptmesh.config import Config
from gptmesh.mesh.machine import usable_cores
from gptmesh.runtime import tf


def session_config(config: Config) -> tf.compat.v1.ConfigProto:
    """Shares the cores out among the devices, each of which runs one operation at a time."""
    cores, n_devices = usable_cores(), config.n_devices
    settings = tf.compat.v1.ConfigProto(
        device_count={"CPU": n_devices, "GPU": 0},
        intra_op_parallelism_threads=max(1, cores // n_devices),
        inter_op_parallelism_threads=min(cores, n_devices),
        use_per_session_threads=True,
        allow_soft_placement=True,
    )
    # The graph is already fused. Rewriting it slows start-up, and merges what is recomputed.
    settings.graph_options.rewrite_options.disable_meta_optimizer = True
    settings.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return settings
