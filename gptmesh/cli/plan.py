"""`gptmesh plan`."""

import argparse
import functools
import json

from gptmesh.cli import arguments, terminal

HELP = "Show a model's memory, traffic and best layouts, without allocating it."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, reads_weights=False)
    parser.add_argument(
        "--devices", type=arguments.positive, metavar="N", help="default: as in mesh_shape"
    )
    parser.add_argument(
        "--memory",
        type=functools.partial(_amount, binary=True),
        metavar="SIZE",
        help="of each device, such as 16GiB",
    )
    parser.add_argument(
        "--hardware",
        choices=("cpu", "cpu-cluster", "gpu", "tpu"),
        help="default: cpu, which is one process on this machine; but cpu-cluster, a process for "
        "each device, if the devices are given a --memory or are too many for one process",
    )
    parser.add_argument(
        "--flops", type=_amount, metavar="RATE", help="a device's float32 FLOP/s, such as 50T"
    )
    parser.add_argument(
        "--bandwidth", type=_amount, metavar="RATE", help="bytes that it sends a second, as in 25G"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    from gptmesh.config import read_config_values
    from gptmesh.plan.hardware import described
    from gptmesh.plan.subject import config_to_plan
    from gptmesh.plan.summary import as_text, make_plan

    given = read_config_values(args.model, args.overrides)
    config = config_to_plan(given.for_planning(keep_mesh=False) if args.devices else given)
    hardware, devices = described(
        config, args.hardware, args.devices, args.memory, args.flops, args.bandwidth
    )
    plan = make_plan(config, hardware, devices)
    terminal.write(json.dumps(plan) + "\n" if args.json else as_text(plan))


def _amount(text: str, binary: bool = False) -> float:
    from gptmesh.plan.units import parse_amount

    try:
        return parse_amount(text, binary)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an amount such as 16G") from None
