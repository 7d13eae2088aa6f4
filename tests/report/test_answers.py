"""Answers and rewards, on the page and in the terminal."""

import json
from pathlib import Path

import pytest

from gptmesh.report import summarize, write_report
from tests.report.test_page import MARKUP, Page


@pytest.fixture
def rewarded_run(make_run):
    folder = make_run(objective="grpo", best_metric="brief", rewards={"brief": 1, "valid_json": 1})
    metrics, samples = [], []
    for step, reward in (1, 0.01), (2, 0.75):
        train = {"loss": 1e-9, "reward": reward, "answers_per_second": 2.5, "zero_std_share": 0.5}
        metrics += [
            {"step": step, "split": "train", **train, "rewards/brief": 0, "rewards/valid_json": 0},
            {"step": step, "split": "eval", "reward": reward / 2, "brief": reward, "answers": 2},
        ]
        texts = dict.fromkeys(("prompt", "text", "expected"), f"{MARKUP}{step}")
        samples += [{"step": step, "row": row, **texts, "reward": reward} for row in (0, 1)]
    for name, lines in {"metrics": metrics, "samples": samples}.items():
        Path(folder, f"{name}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    return folder


def test_the_summary_leads_with_the_reward(rewarded_run):
    lines = summarize(rewarded_run, 2).splitlines()
    assert lines[0].lstrip().startswith("0.75 |") and "(reward)" in lines[9]
    assert lines[11:] == [
        "Training reward 0.7500, at 2.5 answers/s.",
        "Validation: reward 0.3750, brief 0.7500.",
        "Validation brief: 0.7500 at step 2 (the last and the best).",
    ]


def test_the_page_leads_with_the_reward_and_shows_answers_as_text(rewarded_run, tmp_path):
    write_report([rewarded_run], str(tmp_path / "report.html"))
    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert not page.tags & {"img", "script", "b"} and "loss" not in page.text.lower()
    assert "Training reward0.75Best validation reward0.375 at step 2" in page.text
    for title in ("Reward: training", "reward: brief", "reward: valid_json", "equal rewards"):
        assert title in page.text
    latest, earlier = page.text.split("Earlier answers")
    assert latest.count(f"{MARKUP}2" * 3 + "0.75") == earlier.count(f"{MARKUP}1" * 3) == 2
