"""Fitting a config to this machine, by rule and never by timing, so that the choice repeats."""

import logging

from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.mesh import machine
from gptmesh.model import cost

logger = logging.getLogger(__name__)

# More devices than cores gain nothing, but a few let a cluster's layout be tried on a laptop.
_SPARE_DEVICES = 16
# By this many tokens, products run at full speed and adding up gradients costs under 1%.
_AMPLE_MICROBATCH_TOKENS = 4096
_MEMORY_SHARE = 0.7


def fit_for_training(config: Config) -> Config:
    """With no mesh given, also chooses one, and the microbatch size."""
    if config.mesh_shape is None:
        replicas = _count_replicas(config)
        config = config.replace(mesh_shape=f"all:{replicas}", layout="batch:all")
        if config.tokens_per_mb_per_replica is None:
            config = config.replace(tokens_per_mb_per_replica=_microbatch_tokens(config, replicas))
    check_machine(config)
    return config


def check_machine(config: Config) -> None:
    cores = machine.usable_cores()
    if config.n_devices > max(cores, _SPARE_DEVICES):
        raise InputError(
            f'{config.source}: mesh_shape "{config.mesh_shape}" has {config.n_devices} devices, '
            f"and this machine has {cores} cores. "
            "Add --set mesh_shape=null --set layout=null to have a mesh chosen for it."
        )
    if not machine.has_instructions_for(config.precision):
        logger.warning(
            "This processor has no %s instructions, so it will be slower than float32 "
            "(--set precision=float32).",
            config.precision,
        )


def _count_replicas(config: Config) -> int:
    """Replicas with a core each never wait for one another within a step, unlike threads.

    But each holds gradients of its own, so there are no more than their activations outweigh.
    """
    cores = machine.usable_cores()
    tokens = config.train_batch_size * config.n_ctx
    activations = tokens * cost.activation_bytes_per_token(config)
    return max(
        n
        for n in range(1, cores + 1)
        if cores % n == 0 and config.train_batch_size % n == 0
        if (n - 1) * cost.gradient_bytes(config) <= activations
        if n == 1 or _spare_memory(config, n) >= n * config.n_ctx * activations / tokens
    )


def _microbatch_tokens(config: Config, replicas: int) -> int:
    fitting = _spare_memory(config, replicas) // replicas // cost.activation_bytes_per_token(config)
    return max(config.n_ctx, min(fitting, _AMPLE_MICROBATCH_TOKENS))


def _spare_memory(config: Config, replicas: int) -> int:
    return int(machine.usable_memory() * _MEMORY_SHARE) - cost.state_bytes(config, replicas)
