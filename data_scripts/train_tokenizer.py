"""Trains a byte-level BPE tokenizer, with GPT-Neo's flags or with those of `gptmesh tokenizer`."""

import sys

from gptmesh.cli.neo_scripts import train_tokenizer

if __name__ == "__main__":
    sys.exit(train_tokenizer(sys.argv[1:]))
