"""Trains a byte-level BPE tokenizer, with GPT-Neo's flags or with those of `gptmesh tokenizer`."""

import sys

from gptmesh.cli.main import main
from gptmesh.neo.scripts import train_tokenizer

if __name__ == "__main__":
    sys.exit(main(translate=train_tokenizer))
