import html
import json
from pathlib import Path

import pytest

from gptmesh.report import summarize, write_report
from gptmesh.report.history import read_history
from gptmesh.report.terminal import plot


def test_the_plot_puts_each_loss_at_its_step(make_run, monkeypatch):
    monkeypatch.setattr("gptmesh.report.terminal.WIDTH", 36)
    monkeypatch.setattr("gptmesh.report.terminal.HEIGHT", 5)
    history = read_history(make_run(train={0: 4.0, 5: None, 16: 3.0}, validation={32: 2.0}))
    assert plot(history).splitlines() == [
        "4 |*",
        "  |                *",
        "2 |                                o",
        "  +---------------------------------",
        "   * train  o validation     step 32",
    ]


@pytest.mark.parametrize(
    "losses",
    [{1: 2.0}, {0: 0.0}, {1: 2.0, 2: 3e38}, {step: 9 / step for step in range(1, 5000)}],
    ids=["one point", "zero", "diverged", "long"],
)
def test_the_plot_keeps_its_size(make_run, losses):
    lines = plot(read_history(make_run(train=losses))).splitlines()
    assert (max(map(len, lines)), len(lines)) == (60, 10)
    assert "*" in "".join(lines[:-1])


def test_there_is_no_plot_without_a_finite_loss(make_run):
    assert plot(read_history(make_run(train={1: None}))) == ""


WORSE = "Training has made the model worse: its loss was 2.0000 at step 0."


@pytest.mark.parametrize(
    ("losses", "best", "expected"),
    [
        (
            {0: 2, 5: 1.5, 9: 1},
            9,
            "Validation loss: 2.0000 at step 0, 1.0000 at step 9 (the last and the best).",
        ),
        (
            {0: 2, 5: 1, 9: 1.5},
            5,
            "Validation loss: 2.0000 at step 0, 1.0000 at step 5 (the best), 1.5000 at step 9 "
            '(the last).\nThe last step is worse than the best. step="best" gives step 5.',
        ),
        (
            {0: 2, 5: 1, 9: 3},
            5,
            "Validation loss: 2.0000 at step 0, 1.0000 at step 5 (the best), 3.0000 at step 9 "
            f'(the last).\n{WORSE} step="best" gives step 5.',
        ),
        (
            {0: 2, 5: 3, 9: None},
            0,
            "Validation loss: 2.0000 at step 0 (the best), not finite at step 9 (the last).\n"
            f'{WORSE} step="best" gives step 0.',
        ),
        (
            {0: 2, 9: 3},
            None,
            f"Validation loss: 2.0000 at step 0 (the best), 3.0000 at step 9 (the last).\n{WORSE}",
        ),
        ({5: 2, 9: 1}, 9, "Validation loss: 1.0000 at step 9 (the last and the best)."),
    ],
    ids=["better", "overfitted", "worse", "diverged", "no best kept", "from scratch"],
)
def test_summary_and_page_set_the_last_step_beside_step_0_and_the_best(
    make_run, tmp_path, losses, best, expected
):
    run = make_run(validation=losses)
    if best is not None:
        Path(run, f"best/step-{best}").mkdir(parents=True)
        Path(run, f"best/step-{best}/manifest.json").write_text('{"saved_at": 1}')
    assert summarize(run, 9).endswith(f"\n{expected}\n")
    write_report([run], str(tmp_path / "page.html"))
    page = html.unescape((tmp_path / "page.html").read_text("utf-8"))
    assert all(line in page for line in expected.splitlines())


def test_only_validations_of_the_same_data_are_compared_and_in_the_metrics_direction(
    make_run, tmp_path
):
    run = make_run(best_metric="accuracy")
    lines = [(0, 0.9, 10), (3, 0.2, 20), (6, 0.4, 20), (9, 0.3, 20)]
    Path(run, "metrics.jsonl").write_text(
        "\n".join(
            json.dumps({"step": step, "split": "eval", "accuracy": x, "loss": 1 - x, "tokens": n})
            for step, x, n in lines
        )
    )
    assert summarize(run, 9).endswith(
        "Validation token accuracy: 0.4000 at step 6 (the best), 0.3000 at step 9 (the last).\n"
        "The last step is worse than the best.\n"
    )
    write_report([run], str(tmp_path / "page.html"))
    assert "Best validation loss</th><td>0.6 at step 6" in (tmp_path / "page.html").read_text()
