"""The two data scripts. Each takes GPT-Neo's flags, or else those of our own command."""

import argparse
import contextlib
import dataclasses
import glob
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from tqdm import tqdm

from gptmesh import ownership, storage
from gptmesh.data.encoding import encode_documents
from gptmesh.data.readers.documents import DataFiles, Document, Entry
from gptmesh.data.readers.inputs import TextFiles
from gptmesh.data.readers.layout import Reading
from gptmesh.data.records import Tokens, encode_record
from gptmesh.errors import InputError
from gptmesh.neo import CONFIG_FOLDER, Translation, count, positive
from gptmesh.publishing import new_draft
from gptmesh.text_files import COMPRESSED
from gptmesh.tokenizer import Tokenizer, load_tokenizer

_INPUT_SUFFIXES = (".txt", ".jsonl", ".parquet", ".tar", ".tgz", *COMPRESSED)
TOKENIZER_FILE = "byte-level-bpe.tokenizer.json"
_CHUNK_SIZE = 2048

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class _Counts:
    documents: int = 0
    short_documents: int = 0
    records: int = 0
    tokens: int = 0
    spare_tokens: int = 0  # Those after the last whole chunk.
    files: int = 0


def create_tfrecords(words: Sequence[str], parser: argparse.ArgumentParser) -> Translation:
    if not _has_their_flags(words):
        return ["prepare", *words]
    _add_record_arguments(parser)
    return _create_records(parser.parse_args(words))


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
    files = _files_in(args.base_dir, ("." + args.file_type.lstrip(".").lower(),))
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


def _files_in(folder: str, suffixes: tuple[str, ...]) -> list[str]:
    """Those directly in the folder, as GPT-Neo's scripts take them."""
    if not storage.is_dir(folder):
        raise InputError(f"{folder}: no such folder. Name the folder that holds the text.")
    names = [name for name in storage.list_dir(folder) if not name.startswith(".")]
    paths = [storage.join(folder, name) for name in names if name.lower().endswith(suffixes)]
    files = [path for path in paths if not storage.is_dir(path)]
    if not files:
        raise InputError(
            f"{folder}: none of its {len(names):,} files ends in {', '.join(suffixes)}. "
            "Name the folder that holds the text."
        )
    return files


def _create_records(args: argparse.Namespace) -> str:
    """Adds `NAME_<number>_<records>.tfrecords` to the output folder. A failure adds nothing."""
    if args.processes > 1024:
        raise InputError(f"--processes is {args.processes}. Choose from 1 to 1024, or 0 for all.")
    if args.processes:
        os.environ["RAYON_NUM_THREADS"] = str(args.processes)  # For the tokenizers library.
    description = os.path.join(CONFIG_FOLDER, "dataset_configs", f"{args.name}.json")
    if args.write_dataset_config and storage.kind(description):
        raise InputError(f"{description}: already exists. Move it, or choose another --name.")
    data = DataFiles(TextFiles([*_files_in(args.input_dir, _INPUT_SUFFIXES)]), Reading())
    _require_free_name(args.output_dir, args.name)
    spec = "gpt2" if args.use_gpt2_tokenizer else args.encoder_path or "gpt2"
    tokenizer, counts = load_tokenizer(spec), _Counts()
    separator = [id_ for ids in args.separator or [[tokenizer.eos_id]] for id_ in ids]
    if max(separator, default=0) >= tokenizer.n_vocab:
        raise InputError(
            f"--separator holds {max(separator)}, but the tokenizer has {tokenizer.n_vocab:,} ids. "
            f"Leave it out to use end-of-text, {tokenizer.eos_id}."
        )
    texts = (_as_text(entry, args.ftfy) for entry in data.entries())
    documents = _long_enough(texts, tokenizer, args.minimum_size, counts)
    if args.mode == "documents":
        records: Iterator[Tokens] = (np.concatenate(list(pieces)) for pieces in documents)
    else:
        ending = [np.array(separator, np.int32)]
        stream = (piece for pieces in documents for piece in itertools.chain(pieces, ending))
        records = _chunks(stream, args.chunk_size + 1, counts)
    with tqdm(records, "encoding", unit=" records", disable=None, leave=False) as progress:
        _write_files(iter(progress), args, counts)
    left_out = (
        f"left out: {counts.short_documents:,} document(s) under {args.minimum_size:,} tokens, "
        f"and {counts.spare_tokens:,} token(s) that fill no last chunk"
    )
    if not counts.records:
        raise InputError(
            f"{args.input_dir}: gives no record ({left_out}). Give more text, or lower "
            "--minimum_size or --chunk_size."
        )
    data.log_notes()
    if args.mode == "documents" and (args.separator or args.chunk_size != _CHUNK_SIZE):
        logger.warning("--chunk_size and --separator have no effect with --mode documents.")
    if args.use_gpt2_tokenizer and args.encoder_path:
        logger.warning("--encoder_path has no effect with --use_gpt2_tokenizer.")
    summary = (
        f"{args.output_dir}: {counts.tokens:,} tokens of {counts.documents:,} document(s), as "
        f"{counts.records:,} record(s) in {counts.files:,} file(s)\n  {left_out}\n"
    )
    if args.write_dataset_config:
        _describe(description, storage.join(args.output_dir, args.name), spec, tokenizer)
        summary += f"  dataset config: {description}\n"
    return summary


def _require_free_name(folder: str, ours: str) -> None:
    """Either name's pattern may match the other's files, as `wiki`'s does `wiki_2023`'s."""
    for name in storage.list_dir(folder):
        theirs = re.sub(r"_\d+_\d+\.tfrecords$", "", name)
        ours_matches = re.fullmatch(rf"{re.escape(ours)}_\d.*\.tfrecords", name)
        if ours_matches or (theirs != name and re.match(rf"{re.escape(theirs)}_\d", ours)):
            raise InputError(f"{folder}: already holds {name}. Choose another --name or folder.")


def _describe(path: str, prefix: str, spec: str, tokenizer: Tokenizer) -> None:
    prefix = prefix if storage.is_remote(prefix) else glob.escape(os.path.abspath(prefix))
    fields = {
        "path": f"{prefix}_[0-9]*.tfrecords",  # Not the files of `NAME_val` beside them.
        "eval_path": "",
        "n_vocab": tokenizer.n_vocab,
        "tokenizer_path": os.path.abspath(spec) if os.path.exists(spec) else spec,
        "tokenizer_is_pretrained": not storage.exists(spec),
        "eos_id": tokenizer.eos_id,
    }
    storage.make_dirs(os.path.dirname(path))
    ownership.require_new(path)
    storage.write_json(path, fields)


def _as_text(entry: Entry, fix_text: bool) -> Document:
    if entry.shape not in ("text", "completions"):
        fault = f"GPT-Neo's records cannot hold {entry.shape}"
        raise InputError(f"{entry.origin}: {fault}. Use `gptmesh prepare`.")
    if not fix_text:
        return Document(entry.origin, entry.whole)
    import ftfy

    return Document(
        entry.origin, [ftfy.fix_text("".join(entry.whole()), normalization="NFKC")].copy
    )


def _long_enough(
    documents: Iterable[Document], tokenizer: Tokenizer, minimum: int, counts: _Counts
) -> Iterator[Iterator[Tokens]]:
    """Each document's tokens in pieces, so that a long one is never held whole."""
    numbered = ((str(number), document) for number, document in enumerate(documents))
    encoded = encode_documents(numbered, tokenizer, Reading())
    for _, group in itertools.groupby(encoded, lambda piece: piece[0]):
        pieces, first, size = (tokens for *_, tokens in group), [], 0
        for piece in pieces:
            first.append(piece)
            size += len(piece)
            if size >= max(1, minimum):
                counts.documents += 1
                yield itertools.chain(first, pieces)
                break
        else:
            counts.short_documents += 1


def _chunks(stream: Iterable[Tokens], length: int, counts: _Counts) -> Iterator[Tokens]:
    held: list[Tokens] = []
    for piece in stream:
        held.append(piece)
        counts.spare_tokens += len(piece)
        if counts.spare_tokens >= length:
            tokens = np.concatenate(held)
            counts.spare_tokens %= length
            whole, rest = np.split(tokens, [len(tokens) - counts.spare_tokens])
            held = [rest]
            yield from whole.reshape(-1, length)


def _write_files(records: Iterator[Tokens], args: argparse.Namespace, counts: _Counts) -> None:
    """The files get their names only at the end, so a killed run leaves none that is read."""
    folder, names = args.output_dir, dict[str, str]()
    try:
        for number, first in enumerate(records):
            storage.make_dirs(folder)
            draft, before = new_draft(folder, f"{args.name}_{number}"), counts.records
            names[draft] = ""
            rest = itertools.islice(records, args.files_per - 1)
            with storage.open_binary(draft, "wb") as file:
                for record in itertools.chain([first], rest):
                    file.write(encode_record(record))
                    counts.records += 1
                    counts.tokens += len(record)
                storage.sync(file)
            # GPT-Neo's trainer reads the number of records from the name.
            names[draft] = f"{args.name}_{number}_{counts.records - before}.tfrecords"
    except BaseException:
        with contextlib.suppress(OSError):  # The first error is the one to report.
            for draft in names:
                ownership.remove(draft, ownership.FILE)
        raise
    for draft, name in names.items():
        ownership.move(draft, storage.join(folder, name))
    counts.files = len(names)
