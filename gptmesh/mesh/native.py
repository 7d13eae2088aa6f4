"""Whether a model runs on the native kernels. Needs no TensorFlow."""

from gptmesh.config import Config
from gptmesh.kernels import library
from gptmesh.mesh import tpu
from gptmesh.mesh.gpus import count_gpus


def kernels_name(config: Config | None = None) -> str:
    """The native kernels are for processors, in float32 and bfloat16."""
    if tpu.current() or count_gpus() or (config and config.precision == "float16"):
        return library.TENSORFLOW
    return library.chosen()


def runs_natively(config: Config) -> bool:
    return kernels_name(config) != library.TENSORFLOW
