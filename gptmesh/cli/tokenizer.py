"""`gptmesh tokenizer`: raw text in, a `tokenizer.json` out."""

import argparse
import posixpath

from gptmesh import ownership, storage
from gptmesh.cli import arguments, terminal
from gptmesh.cli.prepare import add_input_arguments, limit_workers
from gptmesh.errors import InputError

HELP = "Train a byte-level BPE tokenizer."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "--vocab-size", type=int, required=True, metavar="N", help="ids, end-of-text included"
    )
    parser.add_argument("--output", required=True, metavar="FILE", help="a new tokenizer.json")


def run(args: argparse.Namespace) -> None:
    limit_workers(args.workers)
    from gptmesh.data import Reading, train_tokenizer

    _require_new(args.output)
    tokenizer = train_tokenizer(args.inputs, args.vocab_size, Reading(arguments.columns(args)))
    _require_new(args.output)  # Training takes a while.
    storage.make_dirs(posixpath.dirname(args.output) or ".")
    tokenizer.save(args.output)
    fewer = ", all that this text gives" if tokenizer.n_vocab < args.vocab_size else ""
    terminal.write(f"{args.output}: a vocabulary of {tokenizer.n_vocab:,}{fewer}\n")


def _require_new(output: str) -> None:
    from gptmesh.tokenizer.settings import settings_path

    ownership.require_new(output)
    if storage.kind(settings := settings_path(output)):
        raise InputError(
            f"{settings}: would be read as the settings of {output}. Move it, or change --output."
        )
