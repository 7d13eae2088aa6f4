"""Inputs that would take unbounded memory or time, as docs/limits.md lists them."""

import bz2
import gzip
import json
import lzma
import os
import subprocess
import sys
from pathlib import Path

import pytest
import zstandard

from gptmesh import text_files
from gptmesh.config import layout, syntax
from gptmesh.data import records
from gptmesh.interop import safetensors_files
from gptmesh.tokenizer import spans, tokenizer
from tests.chat_data import save_chat_tokenizer, turn, write_rows

ROOT = Path(__file__).parents[1]
CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[1]) * 10**6,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sys.argv[2]),) * 2)
from gptmesh.cli.main import main
sys.exit(main(sys.argv[3:]))
"""


def run_capped(command, folder, megabytes=500, seconds=20):
    """The seconds are of processor time."""
    arguments = [sys.executable, "-c", CAPPED, str(megabytes), str(seconds), *command.split()]
    few_threads = {"OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "2"}  # Each has a stack.
    env = os.environ | few_threads
    return subprocess.run(arguments, cwd=folder, env=env, capture_output=True, text=True)


def test_the_manual_states_the_limits_that_hold():
    rows = (ROOT / "docs/limits.md").read_text("utf-8").split("\n\n")[2].splitlines()[2:]
    assert [row.split(" | ")[1].removesuffix(" |") for row in rows] == [
        f"{syntax.MAX_CONFIG_BYTES >> 20} MiB",
        f"{syntax.MAX_LENIENT_CHARACTERS:,} characters",
        f"{syntax.MAX_NESTING} levels",
        f"{layout.MAX_DEVICES:,} devices",
        f"{text_files.MAX_HELD_CHARACTERS:,} characters",
        f"{text_files.MAX_ROW_NESTING} levels",
        f"{text_files.MAX_EXPANSION} times its packed size",
        f"{spans.MAX_REPEATED_CHARACTERS:,} characters",
        f"{records.MAX_RECORD_BYTES >> 20} MiB",
        f"{tokenizer.MAX_VOCAB_SIZE:,} ids",
        f"{safetensors_files.MAX_INDEX_BYTES >> 20} MiB",
    ]


def bomb(pack):
    """16 GiB of text."""
    return lambda: [pack(b"word " * (2**24 // 5))] * 1024


def long_line():
    return [b'{"text": "', *[b"a" * 2**20] * 600]


def repeated_rows():
    import pyarrow.parquet

    rows = pyarrow.DictionaryArray.from_arrays([0] * 1000, ["word " * 10**6])
    file = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table({"text": rows}), file, store_schema=False)
    return [file.getvalue().to_pybytes()]


def sparse_vocabulary():
    return [b'{"model": {"type": "BPE", "vocab": {"</s>": 4000000000}, "merges": []}}']


PREPARE = "prepare {} --tokenizer bytes --output out"
TRAIN = "train {}"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory cap")
@pytest.mark.parametrize(
    ("name", "content", "command", "words"),
    [
        ("a.txt.gz", bomb(gzip.compress), PREPARE, "500 times its size"),
        ("a.txt.zst", bomb(zstandard.compress), PREPARE, "500 times its size"),
        ("a.txt.xz", bomb(lambda data: lzma.compress(data, preset=0)), PREPARE, "500 times"),
        ("a.jsonl.bz2", lambda: [bz2.compress(b" " * 2**24)] * 1024, PREPARE, "500 times"),
        ("a.parquet", repeated_rows, PREPARE, "500 times"),
        ("a.jsonl", long_line, PREPARE, "line 1: reaches the limit"),
        ("a.json", long_line, "prepare text --tokenizer {} --output out", "read whole"),
        ("a.json", sparse_vocabulary, "prepare text --tokenizer {} --output out", "16,777,216"),
        ("a.json", long_line, TRAIN, "too large for a config"),
        ("a.json", lambda: [b"[" * 4_000_000], TRAIN, "nested too deeply"),
        ("a.json", lambda: [b'{"seed": [', b"1," * 32_000, b"x"], TRAIN, "not valid JSON"),
        ("a.json", lambda: [b'{"mesh_shape": "x:99999,y:99999"}'], TRAIN, "devices"),
    ],
)
def test_a_refusal_takes_little_time_and_memory(tmp_path, name, content, command, words):
    (tmp_path / "text").write_text("text")
    with (tmp_path / name).open("wb") as file:
        file.writelines(content())
    result = run_capped(command.format(name), tmp_path)
    (tmp_path / name).unlink()
    assert result.returncode == 2, result.stderr
    assert result.stderr.startswith(f"error: {name}")
    assert words in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["text"]


LONG_ROWS = {
    "conversation": lambda text: {"messages": [turn("user", "Hi"), turn("assistant", text)]},
    "completion": lambda text: {"prompt": text, "completion": "so"},
    "preference": lambda text: {"prompt": "Hi", "chosen": text, "rejected": "no"},
}


@pytest.mark.parametrize(
    ("shape", "megabytes", "cap"),
    [
        *(pytest.param(shape, 3, 500, marks=pytest.mark.slow) for shape in LONG_ROWS),
        pytest.param("conversation", 20, 2000, marks=pytest.mark.release),
    ],
)
def test_a_row_within_the_limit_is_prepared_in_bounded_memory(tmp_path, shape, megabytes, cap):
    write_rows(tmp_path / "a.jsonl", [LONG_ROWS[shape]("word " * (megabytes * 200_000))])
    save_chat_tokenizer(tmp_path / "chat")
    result = run_capped("prepare a.jsonl --tokenizer chat --output out", tmp_path, cap, 600)
    assert result.returncode == 0, result.stderr
    n_tokens = json.loads((tmp_path / "out/dataset.json").read_text())["train"]["n_tokens"]
    assert 0 < n_tokens - megabytes * 10**6 < 40 * (2 if shape == "preference" else 1)


DEEP = "[" * 900 + "]" * 900
TURNS = '[{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"%s}]'
CALL = ', "tool_calls": [{"function": {"name": "f", "arguments": %s}}]'


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize(
    "fields",
    [
        '"messages": ' + TURNS % f', "extra": {DEEP}',
        '"messages": ' + json.dumps(TURNS % f', "extra": {DEEP}'),
        '"messages": ' + TURNS % (CALL % json.dumps(f'{{"a": {DEEP}}}')),
        f'"messages": {TURNS % ""}, "tools": ' + json.dumps(f'[{{"a": {DEEP}}}]'),
        f'"prompt": "a", "completion": "b", "label": {DEEP}',
    ],
    ids=["field", "in a string", "arguments", "tools", "label"],
)
def test_a_deeply_nested_row_is_refused_in_one_line(tmp_path, cli, name, fields):
    (tmp_path / name).write_text(f"{{{fields}}}")
    chat = save_chat_tokenizer(tmp_path / "chat")
    status, _, errors = cli(
        "prepare", tmp_path / name, "--tokenizer", chat, "--output", tmp_path / "o"
    )
    assert status == 2 and f"{name}, line 1" in errors and "nested" in errors
