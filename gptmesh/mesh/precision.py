"""What `precision` comes to on this machine. Importing this loads no TensorFlow."""

import ctypes
import functools
import logging

from gptmesh.cluster import machine
from gptmesh.cluster.engine import accelerators, on_xla
from gptmesh.cluster.gpus import gpus_have_bfloat16
from gptmesh.cluster.job import Job
from gptmesh.config import Config
from gptmesh.errors import InputError, setting
from gptmesh.kernels import library
from gptmesh.mesh.native import kernels_name, runs_natively

logger = logging.getLogger(__name__)

# Below this gain in the inner loop, rounding the operands takes back what int16 saves.
LEAST_INT16_GAIN = 1.3
_CHOICES = ("float32", "int16", "bfloat16")


@functools.cache
def int16_gain(kernels: str) -> float:
    """The rate of a build's int16 inner loop over that of its float32 one, as timed here."""
    measure = library.open_library(kernels).gptmesh_int16_gain
    measure.argtypes, measure.restype = [], ctypes.c_double
    return float(measure())


def fastest_on_processor(kernels: str) -> str:
    if machine.has_amx():
        return "bfloat16"
    if kernels != library.TENSORFLOW and int16_gain(kernels) >= LEAST_INT16_GAIN:
        return "int16"
    return "bfloat16" if machine.has_instructions_for("bfloat16") else "float32"


def fastest() -> str:
    """For training on this process's devices."""
    platform = accelerators().platform
    if platform == "cpu":
        return fastest_on_processor(kernels_name())
    return "bfloat16" if platform == "tpu" or gpus_have_bfloat16() else "float32"


def for_training(config: Config, job: Job, recorded: str | None) -> Config:
    """Settles `auto`. A resumed run keeps its `recorded` precision, if `auto` may choose that."""
    cannot_run = config.precision == "int16" and not runs_natively(config)
    if cannot_run and not config.auto_precision:
        used = "the xla engine" if on_xla() else "TensorFlow's kernels"
        raise InputError(
            f'{config.source}: "precision" int16 needs the native kernels, and this would train '
            f"on {used}. Add {setting('precision', 'auto')}."
        )
    if config.precision != "auto" and not cannot_run:
        return config
    if recorded not in _CHOICES or (recorded == "int16" and not runs_natively(config)):
        first, *others = job.gather("the precision", fastest())
        recorded = first if all(x == first for x in others) else "float32"
    return config.replace(precision=recorded, auto_precision=True)


def for_inference(config: Config) -> Config:
    """For all but training steps, so that validation and `eval` give the same metrics."""
    if config.precision == "auto" or config.auto_precision:
        return config.replace(precision=fastest() if accelerators().number else "float32")
    return config if runs_natively(config) else without_int16(config)


def without_int16(config: Config) -> Config:
    """For a model that runs without the native kernels. Its weights are float32 anyway."""
    if config.precision != "int16":
        return config
    logger.warning('"precision" int16 needs the native kernels, so this model runs in float32.')
    return config.replace(precision="float32")
