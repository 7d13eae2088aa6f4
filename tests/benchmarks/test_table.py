import math

import pytest

from benchmarks import table
from benchmarks.__main__ import main
from benchmarks.contender import SHAPES
from benchmarks.jobs import Job, Result
from benchmarks.schedule import TASKS, schedule

TINY = SHAPES["tiny"]


def trained(name, speed=1000.0, losses=(5.5, 5.4), startup=1.0, cold=True):
    figures = {
        "tokens_per_second": speed,
        "losses": losses,
        "startup_seconds": startup,
        "peak_memory_bytes": 2**30,
    }
    return Result(Job("train", name, TINY, cold=cold), figures)


def row(results, title):
    lines = table.render(results, TASKS, "a machine").splitlines()
    (line,) = [line for line in lines if line.startswith(f"| {title}")]
    return [cell.strip() for cell in line.split("|")[3:-1]]


def test_speeds_are_medians_with_a_share_of_the_peak_and_a_ratio_to_the_best_peer():
    flops = 6 * (12 * 4 * 128**2 + 256 * 128) + 6 * 4 * 128 * 64
    results = [
        Result(Job("product", "XLA"), {"flops_per_second": 10_000 * flops}),
        Result(Job("product", "NumPy"), {"flops_per_second": 5_000 * flops}),
        *(trained("gptmesh", speed) for speed in (100, 6000, 7000)),
        trained("torch", 2000),
        trained("jax", 4000),
    ]
    assert row(results, "Training") == ["6,000 (60%)", "2,000 (20%)", "4,000 (40%)", "1.50 (jax)"]


def test_start_up_counts_only_cold_caches_and_the_quickest_peer_is_the_best():
    results = [
        trained("gptmesh", startup=6),
        trained("torch", startup=3),
        trained("torch.compile", startup=40),
        *[trained("torch.compile", startup=8, cold=False)] * 2,
    ]
    assert row(results, "Start") == ["6.0", "3.0", "40.0", "2.00 (torch)"]


@pytest.mark.parametrize("second_loss", [5.402, math.nan])
def test_a_loss_that_differs_after_the_update_makes_the_table_invalid(second_loss):
    results = [trained("gptmesh"), trained("jax", losses=(5.5, second_loss, 5.3))]
    first_line = table.render(results, TASKS, "").splitlines()[0]
    assert first_line.startswith("**INVALID: train, tiny: gptmesh and jax")
    assert "step 2" in first_line


def test_rounding_is_no_disagreement():
    assert table.problems([trained("gptmesh"), trained("jax", losses=(5.5005, 5.4))]) == []


def test_decoders_must_choose_the_same_tokens():
    results = [
        Result(Job("decode", name, batch=1), {"tokens": [[7, last]]})
        for name, last in [("gptmesh", 8), ("transformers", 9)]
    ]
    assert table.problems(results) == [
        "decode, batch 1: gptmesh and transformers decode different tokens"
    ]


def test_a_failed_contender_is_shown_and_the_others_are_kept():
    results = [trained("gptmesh"), Result(Job("train", "jax", TINY), {}, "exit status -9")]
    assert row(results, "Training") == ["1,000", "failed", ""]
    assert table.problems(results) == ["train, tiny: jax failed"]


def test_contenders_take_turns_and_only_the_first_compilation_is_cold():
    planned = schedule(["train", "startup"], [TINY], ["gptmesh", "torch.compile"], turns=2)
    assert [(job.contender, job.cold) for job in planned if job.shape] == [
        ("gptmesh", True),
        ("torch.compile", True),
        ("gptmesh", True),
        ("torch.compile", False),
    ]


def test_earlier_results_are_not_overwritten(tmp_path, capsys):
    earlier = tmp_path / "results.json"
    earlier.write_text("hours of work")
    with pytest.raises(SystemExit, match="2"):
        main(["--json", str(earlier)])
    assert "choose a new file" in capsys.readouterr().err
    assert earlier.read_text() == "hours of work"
