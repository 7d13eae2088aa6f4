"""A run goes on with the tokens that it began with and, from data order 2 on, the same rows.

`stored/order-N` was written by the code whose data order was N (1 is that of 0.1.0), and never
changes. It holds a run made from `stored/text`, and the batches and losses that came next.
Order 2's prompts are now packed apart, and `order-2-prompts.json` has what came of them since.
"""

import dataclasses
import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest

import gptmesh
from gptmesh.data import Reading, Recipe, open_corpus, prepare_once
from gptmesh.data.manifest import Manifest, Part, RecordFile
from gptmesh.data.part_writer import PartWriter
from gptmesh.data.record_index import RecordSet
from gptmesh.errors import InputError
from gptmesh.tokenizer import load_tokenizer
from tests.helpers import logged

STORED = Path(__file__).with_name("stored")


@pytest.fixture(params=[1, 2])
def order(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / f"order-{request.param}", tmp_path / "stored"))
    return request.param


def expected(name):
    recorded = json.loads(Path("expected.json").read_text("utf-8"))[name]
    if json.loads(Path("examples/dataset.json").read_text("utf-8"))["format_version"] == 1:
        return recorded
    since = json.loads((STORED / "order-2-prompts.json").read_text("utf-8"))[name]
    if name != "batches":
        return since
    return [next((x for x in since if x[0] == case[0]), case) for case in recorded]


def checksums(corpus):
    training = [corpus.train_batch(step) for step in [*range(40), 10**6]]
    validation = [batch for name in corpus.eval_sets for batch in corpus.eval_batches(name, 3)]
    return [
        zlib.crc32(np.concatenate(batches, axis=1).astype("<i4").tobytes())
        for batches in (training, validation)
    ]


def test_every_mode_gives_the_batches_that_it_gave(order):
    for keys, recorded in expected("batches"):
        found = checksums(open_corpus(gptmesh.Config.from_dict(keys), None))
        has_new_rules = any(word in str(keys) for word in ("slices", "examples", "prepared-text"))
        assert found == recorded or (order == 1 and has_new_rules), keys


@pytest.mark.parametrize("order", [2], indirect=True)
@pytest.mark.parametrize("mode", [None, "documents_random"])
def test_prompts_that_were_stored_as_a_stream_are_kept_apart(order, mode, caplog):
    keys = {"datasets": [["examples", None, mode, 1]], "n_ctx": 512, "train_batch_size": 1}
    corpus = open_corpus(gptmesh.Config.from_dict(keys), None)
    batches = [corpus.train_batch(step) for step in range(corpus.steps_for(1))]
    stored = RecordSet([RecordFile("examples/train-00000.tfrecords")], 10**6, corpus.eos_id, None)
    stream = np.concatenate([stored.read(i) for i in range(len(stored.lengths))])
    labels = np.concatenate([batch.labels[batch.labels >= 0] for batch in batches])
    assert sorted(labels) == sorted([*stream[stream >= 0], corpus.eos_id])
    for batch in batches:
        ends = np.flatnonzero(batch.labels[0, :-1] == corpus.eos_id)
        assert len(ends) and np.flatnonzero(batch.positions[0] == 0).tolist() == [0, *ends + 1]
    corpus.log_notes(None)
    assert "now kept apart" in caplog.text


@pytest.mark.parametrize("order", [1], indirect=True)
def test_a_run_of_order_1_goes_on_under_todays_rules_and_says_so_once(order, uncompiled, cli):
    status, _, errors = cli("eval", "run")
    assert status == 0 and "now kept apart" in errors
    for steps, is_told in ((4, True), (6, False)):
        command = "train", "run", "--data", STORED / "text", f"--set=train_steps={steps}"
        status, _, errors = cli(*command)
        assert status == 0 and ("began under data order 1" in errors) == is_told
    assert [line["step"] for line in logged(Path("run"), "train")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("order", [1], indirect=True)
@pytest.mark.parametrize(
    ("data", "words"),
    [([{"text": "a b"}] * 5, "a different text"), ([STORED / "text", "typo"], "typo: no file")],
)
def test_a_run_of_order_1_refuses_other_data(order, data, words):
    with pytest.raises(InputError, match=words):
        gptmesh.train("run", data=data, train_steps=4)


@pytest.mark.parametrize("order", [2], indirect=True)
def test_a_run_resumes_on_its_own_rows_with_the_same_command(order, uncompiled, cli):
    status, output, errors = cli("eval", "run", "--json", "--text-key", "body")
    assert "--text-key has no effect" in errors
    assert status == 0 and json.loads(output)["loss"] == pytest.approx(expected("loss"), abs=1e-4)
    for steps in (4, 6):  # The second time, from a checkpoint that this code wrote.
        assert cli("train", "run", "--data", STORED / "text", f"--set=train_steps={steps}")[0] == 0
    losses = [line["loss"] for line in logged(Path("run"), "train")]
    assert losses[2:] == pytest.approx(expected("next_losses"), abs=1e-4)


def test_a_new_run_in_an_old_folder_gets_todays_tokens(order):
    tokenizer = str(STORED / "spaced-tokenizer.json")
    made = prepare_once(STORED / "text", "run/prepared-text", tokenizer, 0.05, replace=True)
    assert (made.bos_id, made.train.n_documents, made.eval.n_documents) == (1, 16, 4)


def test_data_without_the_tokenizers_bos_is_pointed_out(order, caplog):
    corpus = open_corpus(gptmesh.Config.from_dict(expected("batches")[0][0]), None)
    corpus.log_notes(load_tokenizer(str(STORED / "spaced-tokenizer.json")))
    assert ("prepare the text again" in caplog.text) == (order == 1)


@pytest.mark.parametrize("order", [2], indirect=True)
def test_order_3_gives_linear_attention_the_packed_rows_of_order_2(order):
    config = gptmesh.Config(datasets=["examples"], n_ctx=64, train_batch_size=2, n_layer=1)
    usual, linear = (
        open_corpus(config.replace(attention_types=[[[kind], 1]]), None).train_batch(0)
        for kind in ("global", "linear")
    )
    np.testing.assert_array_equal(linear, usual)
    assert (linear.positions[linear.labels >= 0] < np.nonzero(linear.labels >= 0)[1]).any()


@pytest.mark.parametrize("order", [2], indirect=True)
def test_a_run_is_told_if_its_rows_change_and_a_later_order_is_refused(order, caplog):
    def check(order, data, kind):
        config = gptmesh.Config(datasets=[data], n_ctx=16, train_batch_size=2, n_layer=1)
        corpus = open_corpus(config.replace(attention_types=[[[kind], 1]]), None)
        caplog.clear()
        corpus.check_data_order({"data": "", "data_order": order})
        return "began under data order" in caplog.text

    assert check(2, "examples", "linear") and check(1, "examples", "global")
    assert not check(3, "examples", "linear") and not check(2, "examples", "global")
    assert not check(1, "documents", "linear")
    with pytest.raises(InputError, match="Upgrade gptmesh"):
        check(4, "documents", "global")


@pytest.mark.parametrize("order", [1], indirect=True)
def test_tokens_added_outside_tokenizer_json_do_not_stop_a_resume(order, uncompiled, cli):
    """0.1.0 did not read them, so its checkpoints lack them."""
    Path("hf").mkdir()
    shutil.copy(STORED / "spaced-tokenizer.json", "hf/tokenizer.json")
    Path("hf/added_tokens.json").write_text('{"<pad>": 14}')
    dataset = {"path": "run/prepared-text/train-*.tfrecords", "tokenizer_path": "hf"}
    Path("neo.json").write_text(json.dumps(dataset))
    command = "train", "run", "--set=datasets=neo.json", "--set=eval_steps=0"
    status, _, errors = cli(*command, "--set=train_steps=3")
    assert status == 0 and "has 15 ids and the model's 14" in errors
    layout = json.loads(Path("hf/tokenizer.json").read_text("utf-8"))
    vocab = layout["model"]["vocab"]
    first, second = list(vocab)[-2:]
    vocab[first], vocab[second] = vocab[second], vocab[first]
    Path("hf/tokenizer.json").write_text(json.dumps(layout))
    status, _, errors = cli(*command, "--set=train_steps=4")
    assert status == 2 and "another tokenizer" in errors


def test_a_long_text_that_was_stored_among_prompts_is_not_cut(tmp_path, monkeypatch):
    monkeypatch.setattr("gptmesh.data.part_writer.RECORD_TOKENS", 50)
    writer = PartWriter(str(tmp_path), "train", 256, None)
    for document in ([97] * 200, [~98, 99]):
        writer.start_document()
        writer.add(np.array(document, np.int32))
    Manifest(257, 256, writer.finish(), Part(0, 0, {}), {}, format_version=2).write(str(tmp_path))
    config = gptmesh.Config(n_ctx=10, train_batch_size=1).replace(datasets=[str(tmp_path)])
    assert open_corpus(config, None).steps_for(1) == 20


def test_data_of_version_2_is_compared_by_what_it_recorded(write, tmp_path):
    path, folder = (
        write("a.jsonl", [{"prompt": "Q", "chosen": "a", "rejected": "b"}]),
        tmp_path / "o",
    )
    recipe = Recipe(Reading(preferred_shape="text", wants_pairs=True))
    made = prepare_once(path, folder, "bytes", recipe=recipe)
    source = {key: made.source[key] for key in ("text", "eval_fraction", "tokenizer")}
    source |= {"text_key": "text", "preferred_shape": "preferences"}
    dataclasses.replace(made, source=source, format_version=2).write(str(folder))
    assert prepare_once(path, folder, "bytes", recipe=recipe).format_version == 2
    with pytest.raises(InputError, match="a different text key"):
        prepare_once(path, folder, "bytes", recipe=Recipe(Reading({"text": "a"}, wants_pairs=True)))
