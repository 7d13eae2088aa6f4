"""`gptmesh export`."""

import argparse

from gptmesh.cli import arguments, terminal

HELP = "Write a model as a Hugging Face folder, PEFT adapters, a GGUF file or a SavedModel."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("--format", required=True, choices=("hf", "peft", "gguf", "savedmodel"))
    parser.add_argument(
        "--output",
        required=True,
        metavar="PATH",
        help="a new or empty folder; for gguf, a new file",
    )
    parser.add_argument(
        "--dtype",
        default="float32",
        metavar="D",
        help="float32 (the default), bfloat16 or float16; for gguf also q8_0",
    )


def run(args: argparse.Namespace) -> None:
    from gptmesh.cluster.job import ONE_PROCESS
    from gptmesh.interop.formats import check_request
    from gptmesh.runs.sources import open_model

    check_request(args.format, args.output, args.dtype)
    model = open_model(args.model, args.overrides, args.step, job=ONE_PROCESS)
    model.export(args.format, args.output, args.dtype)
    what = "" if model.step is None else f" step {model.step}"
    terminal.write(f"Exported{what} to {args.output}\n")
