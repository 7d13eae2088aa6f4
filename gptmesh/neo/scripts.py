"""The two data scripts. Each takes GPT-Neo's flags, or else those of our own command."""

import argparse
import logging
import os
import re
from collections.abc import Sequence

from gptmesh import ownership, storage
from gptmesh.errors import InputError
from gptmesh.neo import CONFIG_FOLDER, Translation, count, positive

TOKENIZER_FILE = "byte-level-bpe.tokenizer.json"
_CHUNK_SIZE = 2048

logger = logging.getLogger(__name__)


def create_tfrecords(words: Sequence[str], parser: argparse.ArgumentParser) -> Translation:
    if not _has_their_flags(words):
        return ["prepare", *words]
    _add_record_arguments(parser)
    return _write_records(parser.parse_args(words))


def train_tokenizer(words: Sequence[str], parser: argparse.ArgumentParser) -> Translation:
    if not _has_their_flags(words):
        return ["tokenizer", *words]
    parser.description = f"Train a tokenizer and write {TOKENIZER_FILE}, as GPT-Neo's script does."
    parser.epilog = "Without these flags, it is `gptmesh tokenizer`."
    add = parser.add_argument
    add("--base_dir", required=True, metavar="DIR", help="text files or archives")
    add("--output_dir", default="tokenizers", metavar="DIR", help="default: %(default)s")
    add("--file_type", default="xz", metavar="SUFFIX", help="xz (the default), txt or another")
    add("--vocab_size", type=int, required=True, metavar="N", help="ids, end-of-text included")
    args = parser.parse_args(words)
    from gptmesh.neo.records import files_in

    files = files_in(args.base_dir, ("." + args.file_type.lstrip(".").lower(),))
    output = storage.join(args.output_dir, TOKENIZER_FILE)
    return ["tokenizer", f"--vocab-size={args.vocab_size}", f"--output={output}", "--", *files]


def _has_their_flags(words: Sequence[str]) -> bool:
    theirs = ("--input_dir", "--base_dir", "--output_dir", "--help", "-h")
    return any(word.partition("=")[0] in theirs for word in words)


def _add_record_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Turn text into TFRecords, as GPT-Neo's script does."
    parser.epilog = "Without these flags, it is `gptmesh prepare`."
    add = parser.add_argument
    add("--input_dir", "--base_dir", required=True, metavar="DIR", help="text files and archives")
    add("--output_dir", default="tfrecords", metavar="DIR", help="default: %(default)s")
    add("--name", type=_plain_name, default="openwebtext", help="what the files' names start with")
    add("--mode", choices=("chunks", "documents"), default="chunks", help="what a record is")
    add("--encoder_path", metavar="FILE", help="a tokenizer.json (default: GPT-2's tokenizer)")
    for flag, kind, default, text in (
        ("--chunk_size", positive, _CHUNK_SIZE, "the model's n_ctx; a record holds one more"),
        ("--files_per", positive, 100_000, "records per file"),
        ("--minimum_size", count, 100, "leave out documents of fewer tokens"),
        ("--processes", count, 0, "threads; 0 is all cores"),
    ):
        add(flag, type=kind, default=default, metavar="N", help=f"{text} (default: {default})")
    add("--separator", nargs="+", type=_ids, metavar="ID", help="default: end-of-text")
    add("--ftfy", action="store_true", help="repair the text with ftfy, and normalize it (NFKC)")
    add("--write_dataset_config", action="store_true", help="as configs/dataset_configs/NAME.json")
    # Its earlier versions had flags for what is the default here.
    add("--no_ftfy", action="store_false", dest="ftfy", help=argparse.SUPPRESS)
    add("--use_gpt2_tokenizer", action="store_true", help=argparse.SUPPRESS)


def _plain_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w .-]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name of letters, digits, _ . and -")
    return text


def _ids(text: str) -> list[int]:
    """One id, or "[0, 1]" as its earlier versions took them."""
    return [count(part.strip()) for part in text.strip("[]").split(",") if part.strip()]


def _write_records(args: argparse.Namespace) -> str:
    if args.processes > 1024:
        raise InputError(f"--processes is {args.processes}. Choose from 1 to 1024, or 0 for all.")
    if args.processes:
        os.environ["RAYON_NUM_THREADS"] = str(args.processes)  # For the tokenizers library.
    from gptmesh.neo import records
    from gptmesh.tokenizer import load_tokenizer

    description = os.path.join(CONFIG_FOLDER, "dataset_configs", f"{args.name}.json")
    if args.write_dataset_config and storage.kind(description):
        raise InputError(f"{description}: already exists. Move it, or choose another --name.")
    files = records.files_in(args.input_dir, records.INPUT_SUFFIXES)
    spec = "gpt2" if args.use_gpt2_tokenizer else args.encoder_path or "gpt2"
    tokenizer = load_tokenizer(spec)
    options = records.RecordOptions(
        name=args.name,
        records_per_file=args.files_per,
        minimum_size=args.minimum_size,
        chunk_size=args.chunk_size if args.mode == "chunks" else None,
        separator=[id_ for ids in args.separator or [[tokenizer.eos_id]] for id_ in ids],
        fix_text=args.ftfy,
    )
    counts = records.write_records(files, args.output_dir, tokenizer, options)
    if args.mode == "documents" and (args.separator or args.chunk_size != _CHUNK_SIZE):
        logger.warning("--chunk_size and --separator have no effect with --mode documents.")
    if args.use_gpt2_tokenizer and args.encoder_path:
        logger.warning("--encoder_path has no effect with --use_gpt2_tokenizer.")
    summary = (
        f"{args.output_dir}: {counts.tokens:,} tokens of {counts.documents:,} document(s), as "
        f"{counts.records:,} record(s) in {counts.files:,} file(s)\n"
        f"  left out: {counts.short_documents:,} document(s) under {args.minimum_size:,} tokens, "
        f"and {counts.spare_tokens:,} token(s) that fill no last chunk\n"
    )
    if args.write_dataset_config:
        fields = {
            "path": records.records_pattern(args.output_dir, args.name),
            "eval_path": "",
            "n_vocab": tokenizer.n_vocab,
            "tokenizer_path": os.path.abspath(spec) if os.path.exists(spec) else spec,
            "tokenizer_is_pretrained": not storage.exists(spec),
            "eos_id": tokenizer.eos_id,
        }
        storage.make_dirs(os.path.dirname(description))
        ownership.require_new(description)
        storage.write_json(description, fields)
        summary += f"  dataset config: {description}\n"
    return summary
