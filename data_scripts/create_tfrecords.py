"""Turns text into TFRecords, with GPT-Neo's flags or with those of `gptmesh prepare`."""

import sys

from gptmesh.cli.neo_scripts import create_tfrecords

if __name__ == "__main__":
    sys.exit(create_tfrecords(sys.argv[1:]))
