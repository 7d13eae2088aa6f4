"""What kind of file a name stands for."""

import posixpath

from gptmesh import compression
from gptmesh.data.readers.containers import READERS
from gptmesh.errors import InputError
from gptmesh.text_files import read_blocks

_MARKUP_STARTS = ("%PDF", "{\\rtf")
ADVICE_BY_SUFFIX = {
    suffix: advice
    for suffixes, advice in {
        ".xlsx .xlsm .xls .ods .numbers": "is a spreadsheet. Save it as CSV, in UTF-8.",
        ".docx .doc .odt .rtf .pdf .epub": "is a formatted document. Save its text as a .txt file.",
        ".bin .idx .npy .npz": (
            "is named as a file of token ids, which is not read. Give the text that it was made "
            "from."
        ),
        ".tfrecords .tfrecord": (
            'holds records. Name their prepared folder or dataset config in "datasets".'
        ),
        ".zip .7z .rar": "is an archive of a kind that is not read. Unpack it.",
        ".sqlite .sqlite3 .db": "is a database. Export the table as CSV or JSON Lines.",
        ".pkl .pickle .pt": "is a pickle, which is never loaded. Save its rows as JSON Lines.",
    }.items()
    for suffix in suffixes.split()
}


def format_suffix(path: str) -> str:
    """The suffix that tells the format: ".jsonl" for "a.JSONL.gz"."""
    stem, suffix = posixpath.splitext(path.lower())
    return posixpath.splitext(stem)[1] if suffix in compression.SUFFIXES else suffix


def has_rows(path: str) -> bool:
    return format_suffix(path) in READERS


def is_plain_text(path: str) -> bool:
    """By its first block, for a file whose suffix says otherwise."""
    try:
        return not next(read_blocks(path), "").startswith(_MARKUP_STARTS)
    except InputError:
        return False
