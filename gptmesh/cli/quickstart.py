"""`gptmesh quickstart`."""

import argparse
import contextlib
import os
import shlex
import tempfile

from gptmesh.cli import arguments, terminal
from gptmesh.cli.predict import Printer
from gptmesh.cli.train import show_result
from gptmesh.sampling.options import SamplingOptions
from gptmesh.waiting import waiting

HELP = "Train a small model on Python's own source, evaluate it and print a sample."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_overrides(parser)


def run(args: argparse.Namespace) -> int:
    from gptmesh.config import read_config_values
    from gptmesh.data.stdlib_text import write_stdlib_source
    from gptmesh.language_model import LanguageModel
    from gptmesh.runs.job import join_to_train
    from gptmesh.runs.sources import open_model
    from gptmesh.sampling.prompts import text_prompts
    from gptmesh.training.trainer import train

    given = read_config_values("quickstart", args.overrides)
    with tempfile.TemporaryDirectory() as folder:
        text = os.path.join(folder, "stdlib.jsonl")
        with waiting("Collecting Python's source"):
            write_stdlib_source(text)
        job, given = join_to_train(given, auto=None)
        result = train(job, given, [text])
    show_result(result)
    if result.signal:
        return 128 + result.signal
    terminal.write("\nA sample:\n\n")
    stored = open_model(result.model_path, job=job)
    with contextlib.closing(LanguageModel.of(stored, job)) as model:
        options = SamplingOptions(max_tokens=300, temperature=0.7, top_k=20)
        Printer().print(model, enumerate(text_prompts(model.tokenizer, ["def "])), options)
    terminal.write(
        f'\nFor more: gptmesh predict {shlex.quote(result.model_path)} --prompt "class "\n'
    )
    return 0
