"""`gptmesh tokenizer`: raw text in, a `tokenizer.json` out."""

import argparse

from gptmesh.cli import arguments, terminal
from gptmesh.cli.prepare import add_input_arguments, limit_workers

HELP = "Train a byte-level BPE tokenizer."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "--vocab-size", type=int, required=True, metavar="N", help="ids, end-of-text included"
    )
    parser.add_argument("--output", required=True, metavar="FILE", help="a new tokenizer.json")


def run(args: argparse.Namespace) -> None:
    limit_workers(args.workers)
    from gptmesh.data import Reading
    from gptmesh.data.tokenizer_training import write_new_tokenizer

    reading = Reading(arguments.columns(args))
    tokenizer = write_new_tokenizer(args.inputs, args.vocab_size, args.output, reading)
    fewer = ", all that this text gives" if tokenizer.n_vocab < args.vocab_size else ""
    terminal.write(f"{args.output}: a vocabulary of {tokenizer.n_vocab:,}{fewer}\n")
