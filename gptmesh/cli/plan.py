"""`gptmesh plan`."""

import argparse
import functools
import json

from gptmesh.cli import arguments, terminal
from gptmesh.plan.accelerators import DEVICES_PER_NODE, PUBLISHED

HELP = "Show a model's memory, traffic, speed and best layouts, without allocating it."
_RATES = {
    "flops": "a device's FLOP/s in float32 products, such as 50T",
    "half_flops": "the same in 16 bits",
    "memory_bandwidth": "bytes that it reads and writes a second",
    "bandwidth": "bytes that it sends a second, as in 25G; with nodes, inside its own",
    "network_bandwidth": "bytes that a whole node sends to the others a second",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    from gptmesh.config import read_config_values
    from gptmesh.plan.hardware import described
    from gptmesh.plan.summary import as_text, make_plan
    from gptmesh.runs.job import config_to_plan

    given = read_config_values(args.model, args.overrides)
    resized = args.devices or args.nodes
    config = config_to_plan(given.for_planning(keep_mesh=False) if resized else given)
    rates = {name: getattr(args, name) for name in _RATES}
    hardware, devices = described(
        config, args.hardware, args.devices, args.memory, nodes=args.nodes, **rates
    )
    plan = make_plan(config, hardware, devices)
    terminal.write(json.dumps(plan) + "\n" if args.json else as_text(plan))
