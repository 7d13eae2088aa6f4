"""Turns text into TFRecords. The same as `gptmesh prepare`."""

import sys

from gptmesh.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["prepare", *sys.argv[1:]]))
