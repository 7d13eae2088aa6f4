"""Keeping users' and models' text from acting on a terminal."""

import argparse
import re
import sys
from typing import NoReturn

# Control characters but tab and newline, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def write(text: str) -> None:
    """To stdout, at once. A file or pipe gets the text as it is."""
    text, encoding = (
        printable(text) if sys.stdout.isatty() else text,
        sys.stdout.encoding or "utf-8",
    )
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


class Parser(argparse.ArgumentParser):
    """argparse repeats a stray argument, such as a file's name, as it is."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))
