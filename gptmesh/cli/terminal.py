"""Writing to stdout, with control characters escaped so that text cannot drive a terminal."""

import argparse
import os
import re
import sys
from typing import Any, NoReturn

# Control characters but tab and newline, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_PATHS = ("MODEL", "RUN", "SOURCE", "INPUT", "FILE", "DIR", "PATH", "T", "FILE_OR_MODULE")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def write(text: str) -> None:
    """To stdout, at once. Names in it are escaped in a pipe too, which may end in a terminal."""
    _print(printable(text))


def write_sample(text: str) -> None:
    """`write` for a model's text, which a file or pipe gets as it is."""
    _print(printable(text) if sys.stdout.isatty() else text)


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def flush_or_discard() -> None:
    """Discards what cannot be written, or Python would try again and exit with 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Parser(argparse.ArgumentParser):
    """Escapes the arguments that its errors repeat, and expands ~ in paths.

    No shell expands the ~ in `--output=~/x`.
    """

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        if options.get("metavar") in _PATHS:
            options.setdefault("type", os.path.expanduser)
        return super().add_argument(*names, **options)

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))
