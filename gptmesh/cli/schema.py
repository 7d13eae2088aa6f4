"""`gptmesh schema`."""

import argparse
import json

HELP = "Print the config's JSON Schema, for editors."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'Save it, and name the file under "$schema" in a config.'


def run(args: argparse.Namespace) -> None:
    from gptmesh.config.schema import json_schema

    print(json.dumps(json_schema(), indent=2))
