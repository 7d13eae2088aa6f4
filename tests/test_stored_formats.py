"""What a release stored opens in every later one.

Each folder in `fixtures/` was written by the release, or in the format, that it is named for, and
never changes. Its `expected.json` holds what that code made of it. A new format adds a folder.
The tokenizer.json of `0.1.0-bos`, the `0.2.0` runs and `checkpoint-3-lora` puts a BOS token before
each text. The `-lora` runs train adapters. The base of `checkpoint-3-lora` has arrays in int8,
bfloat16 and float16, and `prepared-3-lora` has completions, and trains the rows of new tokens.
`checkpoint-3-experts-lora` has an int8 base whose experts were not rounded, and `checkpoint-4-lora`
an int4 base whose experts were.
"""

import json
import shutil
from pathlib import Path

import pytest

import gptmesh
from gptmesh.data import open_corpus
from tests.helpers import logged

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.fixture(params=sorted(Path(__file__).with_name("fixtures").iterdir()), ids=lambda p: p.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text("utf-8"))


def test_a_stored_data_set_gives_the_same_text_and_batches(expected):
    corpus = open_corpus(gptmesh.Config.from_dict(expected["batch_keys"]), None)
    rows = corpus.train_batch(5).tokens.tolist()
    assert [corpus.tokenizer.decode(row) for row in rows] == expected["batch_5"]


def test_a_stored_run_is_evaluated_and_sampled(expected, cli):
    status, output, _ = cli("eval", "run", "--step", "best", "--json")
    assert status == 0 and json.loads(output) == pytest.approx(expected["evaluation"], rel=1e-4)
    [sample] = gptmesh.load("run").generate("The c", max_tokens=12, temperature=0)
    assert sample.text == expected["sample"]


def test_a_stored_run_exports_its_sentencepiece_model(tmp_path):
    run = Path(__file__).with_name("fixtures") / "checkpoint-3-lora/run"
    gptmesh.export_model(run, tmp_path, "hf")
    assert (tmp_path / "tokenizer.model").read_bytes() == b"Never parsed.\n"


def test_experts_that_were_stored_unrounded_stay_so(tmp_path):
    stored = Path(__file__).with_name("fixtures") / "checkpoint-3-experts-lora/run"
    run = shutil.copytree(stored, tmp_path / "run")
    with pytest.raises(gptmesh.InputError, match="would round its base for good"):
        gptmesh.train(run, train_steps=9, round_experts=True)
    keys = json.loads((run / "config.json").read_text())
    for name in ("format_version", "gptmesh_version", "real_path"):
        del keys[name]
    # The config file that the run began with does not name the key either.
    gptmesh.train(keys | {"model_path": str(run), "train_steps": 9, "eval_steps": 0})
    assert not gptmesh.load_config(str(run)).round_experts
    assert "base" in json.loads((run / "checkpoints/step-9/manifest.json").read_text())


@pytest.mark.parametrize("change", [{"round_experts": False}, {"weight_dtype": "auto"}])
def test_a_base_that_was_stored_rounded_stays_so(change, tmp_path, caplog):
    stored = Path(__file__).with_name("fixtures") / "checkpoint-4-lora/run"
    gptmesh.train(shutil.copytree(stored, tmp_path / "run"), train_steps=9, eval_steps=0, **change)
    assert caplog.text.count("The base stays rounded to int4") == 1


@pytest.mark.parametrize("weight_dtype", ["bfloat16", "int8"])
def test_an_earlier_run_without_adapters_keeps_its_experts_unrounded(weight_dtype, tmp_path):
    stored = Path(__file__).with_name("fixtures") / "checkpoint-3-experts-lora/run/config.json"
    keys = json.loads(stored.read_text()) | {"lora_rank": 0, "weight_dtype": weight_dtype}
    (tmp_path / "config.json").write_text(json.dumps(keys))
    assert not gptmesh.load_config(tmp_path).round_experts


def test_a_stored_run_resumes_on_the_same_curve(expected):
    first = len(logged(Path("run"), "train"))
    assert gptmesh.train("run", train_steps=first + 4).steps_taken == 4
    losses = [line["loss"] for line in logged(Path("run"), "train")]
    assert losses[first:] == pytest.approx(expected["next_losses"], abs=1e-4)
