"""The commands that describe a model, a run or the machine: `plan`, `report`, `info`, `schema`."""

import argparse
import functools
import importlib.metadata
import json
import os
import platform
from typing import Any

from gptmesh import __version__
from gptmesh.cli import arguments, terminal
from gptmesh.errors import InputError
from gptmesh.plan.accelerators import DEVICES_PER_NODE, PUBLISHED

_PACKAGES = ("mesh-tensorflow", "numpy", "tokenizers")
_RATES = {
    "flops": "a device's FLOP/s in float32 matmuls, such as 50T",
    "half_flops": "the same in 16 bits",
    "memory_bandwidth": "bytes that it reads and writes a second",
    "bandwidth": "bytes that it sends a second, as in 25G; with nodes, inside its own",
    "network_bandwidth": "bytes that a whole node sends to the others a second",
}


def add_plan(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, reads_weights=False)
    parser.add_argument(
        "--devices", type=arguments.positive, metavar="N", help="default: as in mesh_shape"
    )
    parser.add_argument(
        "--memory",
        type=functools.partial(arguments.amount, binary=True),
        metavar="SIZE",
        help="of each device, such as 16GiB",
    )
    parser.add_argument(
        "--nodes",
        type=arguments.positive,
        metavar="N",
        help=f"machines that hold the devices; a named accelerator has {DEVICES_PER_NODE} in each",
    )
    kinds = ("cpu", "cpu-cluster", "gpu", "tpu", *PUBLISHED)
    parser.add_argument(
        "--hardware",
        type=str.lower,
        choices=kinds,
        metavar="NAME",
        help=f"{', '.join(kinds)}. Default: cpu, which is one process on this machine; but "
        "cpu-cluster, a process for each device, if the devices are given a --memory or --nodes "
        "or are too many for one process",
    )
    for name, meaning in _RATES.items():
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=arguments.amount, metavar="RATE", help=meaning
        )
    parser.add_argument(
        "--compile",
        action="store_true",
        help="also compile the step for the named GPU, which gives its exact memory",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def plan(args: argparse.Namespace) -> None:
    """Show a model's memory, traffic, speed and best layouts, without allocating it."""
    from gptmesh.config import read_config_values
    from gptmesh.plan.hardware import described, with_precision_for
    from gptmesh.plan.summary import as_text, make_plan
    from gptmesh.runs.job import config_to_plan

    if args.compile and args.hardware not in PUBLISHED:
        raise InputError(f"--compile needs a named GPU. Add --hardware {' or '.join(PUBLISHED)}.")
    given = read_config_values(args.model, args.overrides)
    if args.hardware not in (None, "cpu"):  # What a run chose here says nothing of other hardware.
        given = given.with_auto_precision()
    resized = args.devices or args.nodes
    config = config_to_plan(given.for_planning(keep_mesh=False) if resized else given)
    rates = {name: getattr(args, name) for name in _RATES}
    hardware, devices = described(
        config, args.hardware, args.devices, args.memory, nodes=args.nodes, **rates
    )
    config = with_precision_for(hardware, config)
    if args.compile:
        os.environ["JAX_PLATFORMS"] = "cpu"  # This machine's own GPUs may be in use.
        from gptmesh.estimator.compiling import compile_training
    made = make_plan(config, hardware, devices, compile_training if args.compile else None)
    terminal.write(json.dumps(made) + "\n" if args.json else as_text(made))


def add_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run folders, shown side by side")
    parser.add_argument(
        "--output",
        default="report.html",
        metavar="FILE",
        help="the page to write; only an earlier report is replaced (default: %(default)s)",
    )


def report(args: argparse.Namespace) -> None:
    """Write one self-contained HTML page about one or more runs."""
    from gptmesh.report import write_report

    write_report(args.runs, args.output)
    terminal.write(f"{args.output}\n")


def add_info(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def info(args: argparse.Namespace) -> None:
    """Print the versions, the processor, the devices, the engine and the kernels in use."""
    from gptmesh.cluster import machine
    from gptmesh.cluster.engine import accelerators, engine_name
    from gptmesh.cluster.gpus import count_gpus, unhidden_gpus
    from gptmesh.kernels import library
    from gptmesh.mesh.native import register_kernels
    from gptmesh.mesh.precision import fastest

    kernels = register_kernels()  # This refuses a wrong choice before TensorFlow loads.
    from gptmesh.runtime import tf

    versions = {"gptmesh": __version__, "python": platform.python_version()}
    versions["tensorflow"] = tf.__version__
    versions |= {name: importlib.metadata.version(name) for name in _PACKAGES}
    kind, count = accelerators()
    facts: dict[str, Any] = {
        "versions": versions,
        "processor": machine.processor_name(),
        "cores": machine.usable_cores(),
        "memory_bytes": machine.usable_memory(),
        "devices": ["CPU", *(f"{kind.upper()}:{number}" for number in range(count))],
        "unusable_gpus": [] if count_gpus() else [gpu.name for gpu in unhidden_gpus()],
        "engine": engine_name(),
        "kernels": kernels,
        "available_kernels": library.available(),
        "auto_precision": fastest(),
    }
    if args.json:
        terminal.write(json.dumps(facts) + "\n")
        return
    unusable = ", ".join(dict.fromkeys(facts["unusable_gpus"]))
    devices = ", ".join(facts["devices"]) + f" (JAX cannot use: {unusable})" * bool(unusable)
    terminal.write(
        f"Versions:  {', '.join(f'{name} {version}' for name, version in versions.items())}\n"
        f"Processor: {facts['processor']}\n"
        f"Usable:    {facts['cores']} cores, {facts['memory_bytes'] / 2**30:.1f} GiB\n"
        f"Devices:   {devices}\n"
        f"Engine:    {facts['engine']}\n"
        f"Kernels:   {kernels} (available: {', '.join(facts['available_kernels'])})\n"
        f"Precision: auto trains in {facts['auto_precision']}\n"
    )


def add_schema(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'Save it, and name the file under "$schema" in a config.'


def schema(args: argparse.Namespace) -> None:
    """Print the config's JSON Schema, for editors."""
    from gptmesh.config.schema import json_schema

    print(json.dumps(json_schema(), indent=2))
