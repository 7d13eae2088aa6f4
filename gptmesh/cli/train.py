"""`gptmesh train` and `gptmesh quickstart`."""

import argparse
import contextlib
import os
import shlex
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gptmesh.cli import arguments, terminal
from gptmesh.cli.job import in_job
from gptmesh.cli.predict import Printer
from gptmesh.sampling.options import SamplingOptions
from gptmesh.waiting import waiting

if TYPE_CHECKING:
    from gptmesh.training.trainer import TrainResult


def add_train(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, reads_weights=False)
    arguments.add_data(
        parser, "text, conversations or preferences, prepared once inside the run folder"
    )
    arguments.add_files(parser, "--eval-data", "data to validate on, in place of a held-out share")
    parser.add_argument("--new", action="store_true", help="move an existing run aside first")
    parser.add_argument(
        "--profile", action="store_true", help="trace a few steps and list the costliest operations"
    )
    planned = parser.add_mutually_exclusive_group()
    for flag, auto, text in (
        ("--auto_layout", "layout", "the layout, on the config's mesh"),
        ("--auto_layout_and_mesh_shape", "mesh", "the mesh and the layout"),
    ):
        planned.add_argument(
            flag, action="store_const", dest="auto", const=auto, help=f"let `plan` choose {text}"
        )
    parser.add_argument(
        "--tpu", metavar="NAME", help="local: fail unless this machine's own TPU is found"
    )
    arguments.add_gpu_ids(parser)


@in_job
def train(args: argparse.Namespace) -> int:
    """Train a model, or resume its run."""
    from gptmesh.config import read_config_values

    given = read_config_values(args.model, args.overrides)
    from gptmesh.cluster.engine import require_tpu
    from gptmesh.runs.job import join_to_train
    from gptmesh.training import trainer

    if args.tpu:
        require_tpu(args.tpu)
    job, given = join_to_train(given, args.auto, args.new)
    result = trainer.train(
        job, given, args.data, (), args.new, args.profile, args.auto, args.eval_data
    )
    return _show_result(result, args.plugins)


def _show_result(result: "TrainResult", plugins: Sequence[str] = ()) -> int:
    """Prints how the run ended, and gives the exit status."""
    text = result.summary(with_metrics=result.steps_taken > 0)
    signal = result.signal if result.stop_reason else None
    if signal:
        words = [result.model_path, *(word for name in plugins for word in ("--plugin", name))]
        text += f"To go on: gptmesh train {shlex.join(words)}\n"
    try:
        terminal.write(text)
    except OSError:  # The run is saved, even if nobody is left to read this.
        terminal.flush_or_discard()
    return 128 + signal if signal else 0


def quickstart(args: argparse.Namespace) -> int:
    """Train a small model on Python's own source, evaluate it and print a sample."""
    from gptmesh.config import read_config_values
    from gptmesh.data.stdlib_text import write_stdlib_source
    from gptmesh.language_model import LanguageModel
    from gptmesh.runs.job import join_to_train
    from gptmesh.runs.sources import open_model
    from gptmesh.sampling.prompts import text_prompts
    from gptmesh.training import trainer

    given = read_config_values("quickstart", args.overrides)
    with tempfile.TemporaryDirectory() as folder:
        text = os.path.join(folder, "stdlib.jsonl")
        with waiting("Collecting Python's source"):
            write_stdlib_source(text)
        job, given = join_to_train(given, auto=None)
        result = trainer.train(job, given, [text])
    _show_result(result)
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
