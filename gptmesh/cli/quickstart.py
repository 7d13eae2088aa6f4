"""`gptmesh quickstart`."""

import argparse
import contextlib
import os
import shlex
import tempfile

from gptmesh.cli import arguments, terminal
from gptmesh.cli.predict import stream
from gptmesh.sampling.options import SamplingOptions
from gptmesh.waiting import waiting

HELP = "Train a small model on Python's own source, evaluate it and print a sample."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_overrides(parser)


def run(args: argparse.Namespace) -> int:
    from gptmesh.config import read_config_values
    from gptmesh.data.stdlib_text import write_stdlib_source
    from gptmesh.estimator.language_model import LanguageModel
    from gptmesh.estimator.sources import open_model
    from gptmesh.estimator.trainer import train
    from gptmesh.report import summarize

    given = read_config_values("quickstart", args.overrides)
    with tempfile.TemporaryDirectory() as folder:
        text = os.path.join(folder, "stdlib.jsonl")
        with waiting("Collecting Python's source"):
            write_stdlib_source(text)
        result = train(given, [text])
    if result.signal:
        return 128 + result.signal
    terminal.write(summarize(result.model_path) + "\nA sample:\n\n")
    with contextlib.closing(LanguageModel.of(open_model(result.model_path))) as model:
        stream(model, ["def "], SamplingOptions(max_tokens=300, temperature=0.7, top_k=20), [])
    terminal.write(
        f'\nFor more: gptmesh predict {shlex.quote(result.model_path)} --prompt "class "\n'
    )
    return 0
