"""The commands that read raw text: `prepare` and `tokenizer`."""

import argparse
import os

from gptmesh.cli import arguments, terminal
from gptmesh.errors import InputError, naming_flags


def add_prepare(parser: argparse.ArgumentParser) -> None:
    _add_inputs(parser)
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--tokenizer",
        required=True,
        metavar="T",
        help="bytes, chars, a tokenizer.json, a model's folder or a Hugging Face name",
    )
    parser.add_argument(
        "--eval-fraction",
        type=float,
        default=0.0,
        metavar="F",
        help="share of the documents, or of a lone document's tail, kept for validation",
    )
    parser.add_argument(
        "--eos-id", type=int, metavar="ID", help="the end-of-text id (default: the tokenizer's own)"
    )
    parser.add_argument(
        "--chat-template", metavar="FILE", help="a Jinja file (default: the tokenizer's own)"
    )
    parser.add_argument(
        "--preferred-shape",
        choices=("text", "conversations", "preferences"),
        help="how rows are read that fit several shapes (default: as conversations if there is a "
        "chat template)",
    )
    parser.add_argument(
        "--chat-template-kwargs", metavar="JSON", help="variables for the chat template"
    )
    parser.add_argument(
        "--new-tokens", nargs="+", default=[], metavar="TOKEN", help="special tokens to add"
    )
    parser.add_argument(
        "--special-tokens-in-text",
        choices=("true", "false"),
        help="whether a special token's spelling in a text is that token",
    )


def _add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="text, JSON, JSON Lines, CSV, TSV, Parquet or Arrow: files, folders or patterns",
    )
    arguments.add_columns(parser)
    parser.add_argument("--workers", type=int, metavar="N", help="threads (default: all cores)")


def _limit_workers(workers: int | None) -> None:
    if workers is None:
        return
    if not 1 <= workers <= 1024:
        raise InputError(f"--workers is {workers}. Choose from 1 to 1024.")
    os.environ["RAYON_NUM_THREADS"] = str(workers)  # The tokenizers library's only such setting.


def prepare(args: argparse.Namespace) -> None:
    """Turn text or conversations into a folder of TFRecords, for any context length."""
    _limit_workers(args.workers)
    from gptmesh.config import Config, parse_overrides
    from gptmesh.data import Reading, Recipe, preparation
    from gptmesh.text_files import read_text
    from gptmesh.tokenizer import load_tokenizer

    encoder = args.tokenizer
    if args.eos_id is not None:
        if encoder in ("bytes", "chars"):
            raise InputError(f"the {encoder} tokenizer has its own end-of-text. Drop --eos-id.")
        encoder = load_tokenizer(encoder, args.eos_id)
    keys = ("preferred_shape", "special_tokens_in_text", "chat_template_kwargs")
    given = parse_overrides([f"{key}={vars(args)[key]}" for key in keys if vars(args)[key]])
    config = Config(**given).replace(columns=arguments.columns(args))
    template = args.chat_template and read_text(args.chat_template)
    recipe = Recipe(Reading.of(config, new_tokens=args.new_tokens), template)
    with naming_flags("chat_template"):
        made = preparation.prepare(args.inputs, args.output, encoder, args.eval_fraction, recipe)
    terminal.write(f"{args.output}: a vocabulary of {made.n_vocab:,}\n")
    noun = "document" if made.shape == "text" else made.shape.removesuffix("s")
    for label, part in (("training", made.train), ("validation", made.eval)):
        documents = f"{part.n_documents:,} {noun}{'' if part.n_documents == 1 else 's'}"
        terminal.write(f"  {label}: {part.n_tokens:,} tokens in {documents}\n")


def add_tokenizer(parser: argparse.ArgumentParser) -> None:
    _add_inputs(parser)
    parser.add_argument(
        "--vocab-size", type=int, required=True, metavar="N", help="ids, end-of-text included"
    )
    parser.add_argument("--output", required=True, metavar="FILE", help="a new tokenizer.json")


def tokenizer(args: argparse.Namespace) -> None:
    """Train a byte-level BPE tokenizer."""
    _limit_workers(args.workers)
    from gptmesh.data import Reading
    from gptmesh.data.tokenizer_training import write_new_tokenizer

    reading = Reading(arguments.columns(args))
    size = write_new_tokenizer(args.inputs, args.vocab_size, args.output, reading).n_vocab
    fewer = ", all that this text gives" if size < args.vocab_size else ""
    terminal.write(f"{args.output}: a vocabulary of {size:,}{fewer}\n")
