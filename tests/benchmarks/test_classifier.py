import json

import pytest

from benchmarks import classifier


@pytest.mark.parametrize("task", classifier.TASKS)
def test_no_held_out_sentence_is_trained_on(task, tmp_path):
    classifier.write_task(tmp_path, task)
    train, held_out = (
        {json.loads(line)["messages"][-2]["content"] for line in path.read_text().splitlines()}
        for path in (tmp_path / "train.jsonl", tmp_path / "held-out.jsonl")
    )
    assert (len(train), len(held_out), len(train | held_out)) == (150, 60, 210)


@pytest.mark.release
@pytest.mark.parametrize("task", classifier.TASKS)
def test_the_chat_config_learns_to_classify_from_150_examples(task, tmp_path):
    assert classifier.measure(tmp_path, task)["exact_match"] >= 0.85
