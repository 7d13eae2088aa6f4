"""Trains a byte-level BPE tokenizer. The same as `gptmesh tokenizer`."""

import sys

from gptmesh.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["tokenizer", *sys.argv[1:]]))
