"""GPT-Neo's command line, data scripts, records and checkpoints.

Each of its programs is a function that `cli.main.main` calls with the user's words and an empty
parser. It returns our command line that does the same or, if it has done the work, what to print.
"""

import argparse
from collections.abc import Sequence

Translation = Sequence[str] | str

CONFIG_FOLDER = "configs"
# Where its defaults differ from ours. They fill in a config that was written for it.
DEFAULTS = {
    "bias_correction": False,
    "scale_attention": False,
    "qkv_bias": False,
    "lr_decay": "none",
}


def count(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
    return int(text)


def positive(text: str) -> int:
    return count(text, 1)
