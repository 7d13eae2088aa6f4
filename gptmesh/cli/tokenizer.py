"""`gptmesh tokenizer`: raw text in, a `tokenizer.json` out."""

import argparse
import posixpath

from gptmesh import storage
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
    from gptmesh.data import train_tokenizer

    if storage.exists(args.output) or args.output.endswith("/"):
        raise InputError(f"{args.output}: already exists, or is a folder. Name a new file.")
    tokenizer = train_tokenizer(args.inputs, args.vocab_size, args.text_key)
    storage.make_dirs(posixpath.dirname(args.output) or ".")
    tokenizer.save(args.output)
    fewer = ", all that this text gives" if tokenizer.n_vocab < args.vocab_size else ""
    print(f"{args.output}: a vocabulary of {tokenizer.n_vocab:,}{fewer}")
