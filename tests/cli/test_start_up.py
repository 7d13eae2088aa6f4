"""Help and a config's faults come at once, because they need no large library."""

import json
import subprocess
import sys

import pytest

from gptmesh.cli.main import COMMANDS

SCRIPT = """
import json, sys
from gptmesh.cli.main import main
for words in json.loads(sys.argv[1]):
    try:
        status = main(words)
    except SystemExit as exit:
        status = exit.code
    loaded = set(sys.argv[3:]) & set(sys.modules)
    assert status == int(sys.argv[2]) and not loaded, (words, status, loaded)
"""
LARGE = ["tensorflow", "numpy", "tokenizers", "huggingface_hub"]


def run_all(commands, status, unwanted):
    arguments = [sys.executable, "-c", SCRIPT, json.dumps(commands), str(status), *unwanted]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_help_loads_no_library():
    commands = [["--help"], ["--version"], ["--model", "x", "--help"]]
    run_all(commands + [[name, "--help"] for name in COMMANDS], 0, [*LARGE, "pydantic"])


@pytest.mark.parametrize("fault", [{"n_layers": 2}, {"n_embd": 32, "n_head": 5}])
def test_a_faulty_config_loads_no_large_library(fault, tmp_path):
    config = tmp_path / "model.json"
    config.write_text(json.dumps(fault))
    rest = {"train": [], "eval": [], "plan": [], "predict": ["--prompt=a"], "--model": []}
    rest["export"] = ["--format=hf", f"--output={tmp_path / 'out'}"]
    run_all([[name, str(config), *flags] for name, flags in rest.items()], 2, LARGE)
