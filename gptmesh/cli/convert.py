"""The commands that convert a model: `import` and `export`."""

import argparse

from gptmesh.cli import arguments, terminal


def add_import(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a Hugging Face name or folder, or a GPT-Neo checkpoint"
    )
    parser.add_argument("--output", required=True, metavar="RUN", help="a new or empty folder")
    parser.add_argument("--config", metavar="FILE", help="the GPT-Neo checkpoint's model config")
    parser.add_argument("--resume", action="store_true", help="keep its optimizer slots and step")
    arguments.add_overrides(parser)


def import_(args: argparse.Namespace) -> None:
    """Make a run folder from Hugging Face weights, PEFT adapters or a GPT-Neo checkpoint."""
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


def add_export(parser: argparse.ArgumentParser) -> None:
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
        help="float32 (the default), bfloat16 or float16; for gguf also q8_0 or q4_0",
    )


def export(args: argparse.Namespace) -> None:
    """Write a model as a Hugging Face folder, PEFT adapters, a GGUF file or a SavedModel."""
    from gptmesh.cluster.job import ONE_PROCESS
    from gptmesh.interop.formats import check_request
    from gptmesh.runs.sources import open_model

    check_request(args.format, args.output, args.dtype)
    model = open_model(args.model, args.overrides, args.step, job=ONE_PROCESS)
    model.export(args.format, args.output, args.dtype)
    what = "" if model.step is None else f" step {model.step}"
    terminal.write(f"Exported{what} to {args.output}\n")
