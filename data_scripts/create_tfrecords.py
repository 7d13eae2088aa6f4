"""Turns text into TFRecords, with GPT-Neo's flags or with those of `gptmesh prepare`."""

import sys

from gptmesh.cli.main import main
from gptmesh.neo.scripts import create_tfrecords

if __name__ == "__main__":
    sys.exit(main(translate=create_tfrecords))
