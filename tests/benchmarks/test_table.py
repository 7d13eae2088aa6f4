import math
import sys

import pytest

import gptmesh
from benchmarks import chat, jobs, recipes, results_file, table
from benchmarks.__main__ import main
from benchmarks.contender import SHAPES, SMOLLM_ADAPTERS, SMOLLM_FULL
from benchmarks.jobs import Job, Result
from benchmarks.schedule import TASKS, schedule

TINY = SHAPES["tiny"]


def trained(
    name, speed=1000.0, losses=(5.5, 5.4), startup=1.0, cold=True, shape=TINY, precision="float32"
):
    figures = {
        "tokens_per_second": speed,
        "losses": losses,
        "startup_seconds": startup,
        "peak_memory_bytes": 2**30,
    }
    figures["precision"] = "int16" if precision == "auto" else precision
    return Result(Job("train", name, shape, cold=cold, precision=precision), figures)


def decoded(name, weight_dtype, speed, **figures):
    job = Job("decode", name, batch=1, weight_dtype=weight_dtype)
    return Result(job, {"tokens_per_second": speed, **figures})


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


def test_smollm_counts_its_real_matrices_and_no_gradients_for_frozen_ones():
    gains, adapters, attention = 61 * 576, 4_884_480, 6 * 30 * 576 * 512
    weights = 134_515_008 - gains
    assert SMOLLM_FULL.training_flops_per_token == 6 * weights + attention
    assert SMOLLM_ADAPTERS.training_flops_per_token == 4 * weights + 6 * adapters + attention


def test_adapters_are_set_against_the_same_contenders_full_speed():
    results = [
        trained("gptmesh", 100, shape=SMOLLM_FULL),
        trained("gptmesh", 150, shape=SMOLLM_ADAPTERS),
        trained("transformers", 80, shape=SMOLLM_FULL),
    ]
    assert row(results, "Adapters") == ["1.50", "", ""]
    assert "Adapters" not in table.render(results[:1], TASKS, "")


def test_start_up_beyond_tensorflow_is_not_set_against_a_peers_whole_start_up():
    results = [trained("gptmesh", startup=9), trained("torch", startup=3)]
    results[0].figures["own_startup_seconds"] = 4
    assert row(results, "The same beyond") == ["4.0", "", ""]


def test_decoders_are_set_like_against_like_each_with_the_limit_for_its_own_weights():
    results = [
        Result(Job("bandwidth", "NumPy"), {"bytes_per_second": 400 * SMOLLM_FULL.matrix_weights}),
        decoded("gptmesh", "auto", 80),
        decoded("gptmesh", "float32", 50),
        decoded("gptmesh", "int8", 120),
        decoded("transformers", "float32", 10),
        decoded("gptmesh", "int4", 400),
        decoded("llama.cpp", "auto", 64),
        decoded("llama.cpp", "float32", 40),
        decoded("llama.cpp", "int8", 160),
        decoded("llama.cpp", "int4", 200),
    ]
    assert [
        row(results, f"Decoding, tokens/s | batch 1, {dtype}")
        for dtype in ("auto", "float32", "int8", "int4")
    ] == [
        ["80.0 (40%)", "10.0 (10%)", "64.0 (32%)", "1.25 (llama.cpp)"],
        ["50.0 (50%)", "10.0 (10%)", "40.0 (40%)", "1.25 (llama.cpp)"],
        ["120.0 (30%)", "", "160.0 (40%)", "0.75 (llama.cpp)"],
        ["400.0 (50%)", "", "200.0 (25%)", "2.00 (llama.cpp)"],
    ]


def test_decoders_that_give_no_tokens_are_left_out_of_the_check():
    results = [decoded("gptmesh", "auto", 1, tokens=[[7]]), decoded("llama.cpp", "float32", 1)]
    assert table.problems(results) == []


def test_without_llama_cpp_its_cells_say_so(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    [absent] = jobs.run([Job("decode", "llama.cpp", batch=1, weight_dtype="int8")], tmp_path)
    results = [decoded("gptmesh", "int8", 50), absent]
    assert row(results, "Decoding") == ["50.0", "not on PATH", ""]
    assert table.problems(results) == []


def test_each_contender_gets_only_the_jobs_that_it_has():
    planned = schedule(TASKS, [SMOLLM_FULL], jobs.CONTENDERS, 1, weight_dtypes=["auto"])
    assert [
        (j.task, j.contender, j.batch, j.weight_dtype) for j in planned if j.case != "machine"
    ] == [
        ("train", "gptmesh", None, "auto"),
        ("train", "transformers", None, "auto"),
        *(
            (task, name, batch, "float32" if name == "transformers" else "auto")
            for name in ("gptmesh", "transformers", "llama.cpp")
            for task, batch in (("decode", 1), ("decode", 16), ("prompt", 1))
        ),
    ]


def test_runs_on_one_machine_are_joined_and_others_are_refused(tmp_path, capsys):
    results = [trained("gptmesh", 3000), trained("torch", 2000)]
    first, second, other = (str(tmp_path / name) for name in ("first", "second", "other"))
    results_file.write(first, results[:1], "a machine")
    results_file.write(second, results[1:], "a machine")
    results_file.write(other, results[1:], "a machine held to AVX2")
    assert main(["--from", first, second]) == 0
    assert capsys.readouterr().out.strip() == table.render(results, TASKS, "a machine")
    for refused, why in [(other, "differs from"), (__file__, "is not a file that --json wrote")]:
        with pytest.raises(SystemExit, match="2"):
            main(["--from", first, refused])
        assert why in capsys.readouterr().err


def test_a_peer_is_shown_once_beside_the_default():
    peer = decoded("transformers", "float32", 40)
    assert row([decoded("gptmesh", "auto", 80), peer], "Decoding")[:2] == ["80.0", "40.0"]
    assert row([peer], "Decoding") == ["40.0", ""]


def test_a_llama_cpp_that_is_not_built_for_the_processor_makes_the_table_invalid():
    peer = decoded("llama.cpp", "auto", 40, build="SSE3", lacks=["AVX", "AVX2"])
    text = table.render([peer], TASKS, "")
    assert text.startswith("**INVALID: llama.cpp was built without AVX, AVX2")
    assert "which here has: SSE3" in text


def test_auto_is_set_against_each_precision_of_the_peers_and_a_slow_one_gives_a_bound():
    def ended(name, **figures):
        return Result(Job("train", name, TINY, precision="bfloat16"), {"time_limit": 9, **figures})

    results = [trained("gptmesh", 1500), trained("gptmesh", 2000, precision="auto")]
    results += [trained("torch"), ended("torch", most_tokens_per_second=50), ended("jax")]
    incomplete = "incomplete: over 40.00 (torch), without jax"
    assert [
        row(results, f"Training, tokens/s | tiny{title} |")
        for title in ("", ", auto against float32", ", auto against bfloat16")
    ] == [
        ["1,500", "1,000", "", "1.50 (torch)"],
        ["2,000", "1,000", "", "2.00 (torch)"],
        ["2,000", "slower than 50", "no step in 9 s", incomplete],
    ]
    results.append(ended("jax", most_tokens_per_second=40))
    assert row(results, "Training, tokens/s | tiny, auto against b")[-1] == "over 40.00 (torch)"
    assert "`auto` precision chose int16" in table.render(results, TASKS, "")


def test_losses_agree_within_the_rounding_of_the_coarser_precision():
    def problems(precision):
        off = trained("gptmesh", losses=(5.5, 5.41), precision=precision)
        return table.problems([off, trained("jax")])

    assert problems("bfloat16") == []
    assert problems("auto")[0].startswith("train, tiny: gptmesh in int16 and jax have losses")


def test_the_chat_rows_name_the_precision_that_was_used(tmp_path, monkeypatch, capsys):
    def train(_, folder, precision=None):
        (folder / "run").mkdir()
        (folder / "run/config.json").write_text('{"precision": "int16"}')
        return [0, 1], [5, 5]

    def run(words, **_):
        monkeypatch.setattr(sys, "argv", words[2:])
        chat.main()

    monkeypatch.setattr(chat, "_train_gptmesh", train)
    monkeypatch.setattr(chat, "_train_trl", train)
    monkeypatch.setattr(chat.machine, "describe", str)
    monkeypatch.setattr(chat.subprocess, "run", run)
    chat.speed(tmp_path, 1, "auto")
    text = capsys.readouterr().out
    assert "| gptmesh in int16 | 5 " in text and "| trl in float32 | 5 " in text


def test_recipes_are_compared_in_float32(monkeypatch):
    def train(text, config, overrides):
        used.add(gptmesh.load_config(config, overrides).precision)
        return recipes.Run(text, config, 1, [])

    used = set()
    monkeypatch.setattr(recipes, "train", train)
    monkeypatch.setattr(sys, "argv", ["recipes", "text.txt"])
    recipes.main()
    assert used == {"float32"}
