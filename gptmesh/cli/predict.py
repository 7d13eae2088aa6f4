"""`gptmesh predict`."""

import argparse
import contextlib
import dataclasses
import json
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gptmesh.cli import arguments, terminal
from gptmesh.cli.job import in_job
from gptmesh.errors import InputError
from gptmesh.sampling.options import OPTION_TYPES, SamplingOptions
from gptmesh.waiting import waiting

if TYPE_CHECKING:
    from gptmesh.estimator.language_model import LanguageModel

HELP = "Continue prompts."
_OPTION_HELP = {
    "max_tokens": "most new tokens per prompt",
    "temperature": "0 is greedy",
    "top_k": "sample among this many likeliest tokens; 0 is off",
    "top_p": "sample among the likeliest tokens that have this much probability",
    "repetition_penalty": "above 1 discourages tokens that are already there",
    "seed": "the same seed gives the same text",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("--prompt", nargs="+", action="extend", default=[], metavar="TEXT")
    parser.add_argument(
        "--prompt-file",
        action="append",
        default=[],
        metavar="F",
        help="a text file is one prompt, and JSON Lines hold one a line; - is standard input, "
        "which is also read when no prompt is given",
    )
    for name, text in _OPTION_HELP.items():
        default = getattr(SamplingOptions, name)
        flag, help_text = f"--{name.replace('_', '-')}", f"{text} (default: {default})"
        parser.add_argument(flag, type=type(default), default=default, metavar="N", help=help_text)
    parser.add_argument(
        "--stop", action="append", default=[], metavar="TEXT", help="end before this (repeatable)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object per prompt")
    arguments.add_gpu_ids(parser)


@in_job
def run(args: argparse.Namespace) -> None:
    options = SamplingOptions(**{name: getattr(args, name) for name in OPTION_TYPES})
    from gptmesh.estimator.job import open_together
    from gptmesh.mesh.processes import peers
    from gptmesh.mesh.processes.cluster import find_cluster

    chiefs_prompts = _read_prompts(args) if find_cluster().is_chief else []
    stored = open_together(args.model, args.overrides, args.step)
    prompts = peers.from_chief("the prompts", lambda: chiefs_prompts)
    with waiting("Importing Mesh TensorFlow"):
        from gptmesh.estimator.language_model import LanguageModel

    with contextlib.closing(LanguageModel.of(stored)) as model, _interruptible():
        if args.json:
            for generation in model.iterate_generations(prompts, options, args.stop):
                terminal.write(json.dumps(dataclasses.asdict(generation)) + "\n")
        else:
            stream(model, prompts, options, args.stop)
    peers.meet()


def _read_prompts(args: argparse.Namespace) -> list[str]:
    from gptmesh.data.prompts import read_prompts

    files = args.prompt_file or ([] if args.prompt or sys.stdin.isatty() else ["-"])
    prompts = [*args.prompt, *(prompt for file in files for prompt in read_prompts(file))]
    if not prompts:
        raise InputError('there is no prompt. Give --prompt TEXT; --prompt "" starts a document.')
    return prompts


def stream(
    model: "LanguageModel", prompts: list[str], options: SamplingOptions, stop: list[str]
) -> None:
    """Prints in the prompts' order: a batch's first as it is made, and the others after it."""
    current, started = 0, False

    def start() -> None:
        nonlocal started
        if not started:
            shown = "" if model.config.remove_partial_sequences else prompts[current]
            terminal.write(("\n" if current else "") + shown)
        started = True

    def on_text(number: int, piece: str) -> None:
        if number == current:
            start()
            terminal.write(piece)

    for generation in model.iterate_generations(prompts, options, stop, on_text):
        rest = "" if started else generation.text
        start()
        terminal.write(rest + "\n")
        current, started = current + 1, False


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Python would see Ctrl-C only after the whole sampling loop, and there is nothing to save."""
    earlier = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)
