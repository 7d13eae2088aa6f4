from pathlib import Path

import pytest

from gptmesh.errors import InputError
from gptmesh.report.history import read_history


def test_a_separate_evaluator_s_lines_join_the_run_s_own_in_order(make_run):
    history = read_history(
        make_run(train={1: 5.0, 2: None}, validation={20: 3.0}, evaluator={30: 2.0, 10: 4.0})
    )
    assert history.train == {"loss": [(1, 5.0), (2, None)]}
    assert history.eval == {"loss": [(10, 4.0), (20, 3.0), (30, 2.0)]}
    assert history.last_step == 30


@pytest.mark.parametrize("file", ["metrics.jsonl", "evaluator/metrics.jsonl", "samples.jsonl"])
def test_a_torn_last_line_is_left_out(make_run, file):
    folder = make_run(train={1: 5.0}, evaluator={1: 4.0}, samples=[(1, "a", "b")])
    whole = read_history(folder)
    with Path(folder, file).open("ab") as log:
        log.write('{"step": 2, "text": "é'.encode()[:-1])
    assert read_history(folder) == whole


@pytest.mark.parametrize("damage", ['{"step": 2, "spl', "[]", '{"step": "2", "split": "train"}'])
def test_damage_before_the_last_line_is_named(make_run, damage):
    log = Path(make_run(train={1: 5.0}), "metrics.jsonl")
    log.write_text(f"{log.read_text()}{damage}\n{log.read_text()}")
    with pytest.raises(InputError, match=r"metrics\.jsonl, line 2: "):
        read_history(log.parent)


@pytest.mark.parametrize("name", ["missing", "", "config.json"])
def test_what_is_not_a_run_is_refused(tmp_path, name):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(InputError, match="not a run folder"):
        read_history(tmp_path / name)


def test_a_remote_run_is_read(make_run, tmp_path):
    folder = make_run(f"memory://{tmp_path.name}", train={1: 5.0})
    assert read_history(folder).train == {"loss": [(1, 5.0)]}
