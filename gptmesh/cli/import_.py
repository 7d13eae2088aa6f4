"""`gptmesh import`."""

import argparse

from gptmesh.cli import arguments, terminal

HELP = "Make a run folder from Hugging Face weights, PEFT adapters or a GPT-Neo checkpoint."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a Hugging Face name or folder, or a GPT-Neo checkpoint"
    )
    parser.add_argument("--output", required=True, metavar="RUN", help="a new or empty folder")
    parser.add_argument("--config", metavar="FILE", help="the GPT-Neo checkpoint's model config")
    parser.add_argument("--resume", action="store_true", help="keep its optimizer slots and step")
    arguments.add_overrides(parser)


def run(args: argparse.Namespace) -> None:
    from gptmesh.model.weights import count_parameters
    from gptmesh.runs.sources import import_model

    if args.config:
        from gptmesh.neo.checkpoint import import_checkpoint

        model = import_checkpoint(
            args.source, args.output, args.config, args.resume, args.overrides
        )
    else:
        model = import_model(args.source, args.output, args.resume, args.overrides)
    size = count_parameters(model.config)
    terminal.write(f"{args.output}: {size:,} parameters, at step {model.snapshot.step}\n")
