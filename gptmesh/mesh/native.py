"""What a model runs on: the native kernels or not. Importing this loads no TensorFlow."""

from gptmesh.cluster import machine
from gptmesh.cluster.engine import VARIABLE, accelerators, on_xla, require_jax
from gptmesh.config import Config
from gptmesh.errors import InputError, setting
from gptmesh.kernels import library


def kernels_name(precision: str | None = None) -> str:
    """The native kernels are for processors, in any precision but float16."""
    if on_xla() or precision == "float16":
        return library.TENSORFLOW
    return library.chosen()


def register_kernels(precision: str | None = None) -> str:
    """Loads TensorFlow and the chosen kernels. Gives the name of those that will really run."""
    if (name := kernels_name(precision)) != library.TENSORFLOW:
        from gptmesh.kernels.operation import register

        register(name)
    return kernels_name(precision)  # TensorFlow may have refused to register the kernels.


def runs_natively(config: Config) -> bool:
    return kernels_name(config.precision) != library.TENSORFLOW


def refuse_offload(config: Config) -> None:
    if config.offload:
        raise InputError(
            f'{config.source}: "offload" does not work on the xla engine, whose state stays on the '
            f'devices. Add {setting("offload", False)}, and save memory with "split_weights" or '
            'with adapters ("lora_rank").'
        )


def require_engine_can_run(config: Config) -> None:
    if not on_xla():
        if config.shards("layers") > 1:
            raise InputError(
                f'{config.source}: layout splits "layers", and only the xla engine runs a '
                f"pipeline. Set {VARIABLE}=xla, or add {setting('mesh_shape', None)} "
                f"{setting('layout', None)} to do without."
            )
        return
    require_jax(f"{VARIABLE}=xla", "xla")
    refuse_offload(config)
    if config.precision == "float16" and accelerators().platform == "tpu":
        raise InputError(f'{config.source}: a TPU has no "float16". Use "bfloat16".')


def describe_device(precision: str | None) -> str:
    """For a run's first line."""
    platform, number = accelerators()
    if number:
        device = f"{platform.upper()} ({number} visible)"
    else:
        cores = machine.usable_cores()
        device = f"CPU ({machine.processor_name()}, {cores} core{'s' * (cores > 1)})"
    how = "Engine: xla" if on_xla() else f"Kernels: {kernels_name(precision)}"
    return f"Device: {device}. {how}."
