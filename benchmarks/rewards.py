"""GRPO on SmolLM2-135M-Instruct, which is to learn to answer in one line of JSON.

`learn` times the manual's recipe, and judges it on unseen prompts. `speed` sets its first steps
beside those of TRL's GRPOTrainer.
"""

import argparse
import dataclasses
import itertools
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import machine, mkl
from benchmarks.contender import SMOLLM

STEPS = 6
SCRIPTS = Path(__file__).parents[1] / "data_scripts"
RECIPE = "one_line,valid_json=0.2"
# With no ties, gptmesh can leave no answer out of a step.
REWARDS = {"no ties": f"{RECIPE},jitter", "the recipe": RECIPE}


@dataclasses.dataclass(frozen=True)
class Trl:
    """The settings that change TRL's speed and memory, and not what it learns.

    The defaults were within 3% of the fastest on the machine of docs/performance.md.
    """

    dtype: str = "bfloat16"
    autocast: bool = True
    microbatch: int = 4
    checkpointing: bool = False
    continuous_batching: bool = False
    compiled: bool = False


class Speed(NamedTuple):
    answers_per_second: float
    answer_tokens: float
    peak_bytes: int
    precision: str


def write_questions(folder: Path) -> tuple[Path, Path]:
    script = SCRIPTS / "questions.py"
    subprocess.run([sys.executable, script, folder], check=True, stdout=subprocess.DEVNULL)
    return folder / "questions.jsonl", folder / "unseen.jsonl"


def jitter(completions: Sequence[Any]) -> list[float]:
    """Too small to teach anything, but it breaks every tie."""
    return [1e-9 * number for number in range(len(completions))]


def _train_gptmesh(data: Path, folder: Path, rewards: str, seed: int) -> list[tuple[float, float]]:
    """When each step ended, and its answers' mean length."""
    import gptmesh

    steps = []

    class Timer(gptmesh.Hook):
        def after_step(self, state: Any) -> None:
            steps.append((time.perf_counter(), state.figures["answer_tokens"]))
            if state.step == STEPS:
                state.request_stop("the benchmark is over")

    runpy.run_path(str(SCRIPTS / "one_line.py"))
    gptmesh.register_reward("jitter", jitter)
    keys: dict[str, Any] = {"init_from": SMOLLM, "rewards": rewards, "eval_fraction": 0}
    gptmesh.train("grpo", data, hooks=[Timer()], model_path=folder, seed=seed, **keys)
    return steps


def _train_trl(data: Path, folder: Path, settings: Trl, seed: int) -> list[tuple[float, float]]:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    import gptmesh
    from gptmesh.eval.built_in_rewards import valid_json

    one_line = runpy.run_path(str(SCRIPTS / "one_line.py"))["one_line"]
    ours, ends, lengths = gptmesh.load_config("grpo"), [], []

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
            ends.append(time.perf_counter())
            control.should_training_stop = state.global_step == STEPS

    def reward(completions: list[Any], completion_ids: list[Any], **_: Any) -> list[float]:
        lengths.append(statistics.mean(map(len, completion_ids)))
        pairs = zip(one_line(completions), completions, strict=True)
        return [right + 0.2 * valid_json(x[0]["content"].strip()) for right, x in pairs]

    config = trl.GRPOConfig(
        str(folder),
        num_generations=ours.grpo_generations,
        max_completion_length=ours.grpo_max_tokens,
        per_device_train_batch_size=settings.microbatch,
        gradient_accumulation_steps=ours.train_batch_size // settings.microbatch,
        learning_rate=ours.lr,
        warmup_steps=ours.warmup_steps,
        lr_scheduler_type=ours.lr_decay,
        adam_beta2=ours.beta2,
        max_steps=ours.train_steps,
        use_cpu=True,
        bf16=settings.autocast and settings.dtype == "bfloat16",
        torch_compile=settings.compiled,
        seed=seed,
        gradient_checkpointing=settings.checkpointing,
        use_transformers_continuous_batching=settings.continuous_batching,
        save_strategy="no",
        report_to="none",
    )
    alpha = int(ours.lora_alpha or ours.lora_rank)
    dtype = getattr(torch, settings.dtype)
    trl.GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=dtype),
        reward,
        config,
        datasets.Dataset.from_list(list(map(json.loads, data.read_text().splitlines()))),
        peft_config=peft.LoraConfig(
            r=ours.lora_rank, lora_alpha=alpha, target_modules="all-linear"
        ),
        callbacks=[Timer()],
    ).train()
    assert "tensorflow" not in sys.modules, "its memory would count against TRL"
    return list(zip(ends, lengths, strict=True))


def _measure_alone(name: str, folder: Path, settings: Trl, seed: int) -> None:
    paths = folder.parent / "questions.jsonl", folder / "run"
    import gptmesh

    if name == "TRL":
        steps, precision = _train_trl(*paths, settings, seed), settings.dtype
    else:
        steps = _train_gptmesh(*paths, REWARDS[name], seed)
        precision = gptmesh.load_config(paths[1]).precision
    ends, lengths = zip(*steps, strict=True)
    n_answers = gptmesh.load_config("grpo").train_batch_size * (STEPS - 1)  # The first is warm-up.
    rate, length = n_answers / (ends[-1] - ends[0]), statistics.mean(lengths[1:])
    measured = Speed(rate, length, machine.peak_memory_bytes(), precision)
    (folder / "speed.json").write_text(json.dumps(measured))


def speed(folder: Path, turns: int, names: Sequence[str], settings: Trl) -> None:
    write_questions(folder)
    results: dict[str, list[Speed]] = {name: [] for name in names}
    for turn, name in itertools.product(range(turns), names):
        (own := folder / f"{name}-{turn}").mkdir()
        words = ["speed", "--alone", name, "--folder", str(own), "--seed", str(turn)]
        words += ["--trl", json.dumps(dataclasses.asdict(settings))]
        command = [sys.executable, "-m", "benchmarks.rewards", *words]
        environment = os.environ | mkl.environment()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
        results[name].append(Speed(*json.loads((own / "speed.json").read_text())))
    print(machine.describe(), settings, sep="\n")
    print("\n| | Answers a second | Tokens an answer | Peak GiB |\n|---|---|---|---|")
    for name, speeds in results.items():
        rates, lengths, peaks, precisions = zip(*speeds, strict=True)
        cells = [f"{statistics.median(rates):.2f} ({', '.join(f'{x:.2f}' for x in rates)})"]
        cells += [f"{statistics.median(lengths):.1f}", f"{max(peaks) / 2**30:.2f}"]
        title = name if name == "TRL" else f"gptmesh, {name}"
        print(f"| {title}, in {' and '.join(sorted({*precisions}))} | {' | '.join(cells)} |")


def learn(folder: Path, seeds: int, chart: str | None = None) -> list[Any]:
    """Gives each seed's history."""
    from gptmesh.report.history import read_history

    data, unseen = write_questions(folder)
    histories = []
    for seed in range(seeds):
        run, began = folder / f"seed-{seed}", time.perf_counter()
        keys = {"init_from": SMOLLM, "rewards": RECIPE, "seed": seed, "model_path": run}
        words = ["train", "grpo", "--data", str(data), "--eval-data", str(unseen)]
        words += ["--plugin", str(SCRIPTS / "one_line.py")]
        words += [word for key, value in keys.items() for word in ("--set", f"{key}={value}")]
        subprocess.run([sys.executable, "-m", "gptmesh", *words], check=True)
        seconds = time.perf_counter() - began
        histories.append(history := read_history(run))
        curve = ", ".join(f"{value:.0%} at step {step}" for step, value in history.eval["one_line"])
        print(f"Seed {seed}: {seconds:.0f} s. Unseen prompts: {curve}.", flush=True)
    if chart:
        _draw(histories, chart)
    return histories


def _draw(histories: Sequence[Any], path: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3), sharey=True, layout="constrained")
    for seed, history in enumerate(histories):
        sampled, unseen = history.train["rewards/one_line"], history.eval["one_line"]
        panels[0].plot(*zip(*sampled, strict=True), linewidth=1)
        panels[1].plot(*zip(*unseen, strict=True), ".-", linewidth=1, label=f"Seed {seed}")
    panels[0].set(title="Sampled in training", xlabel="Step", ylabel="Share in the format")
    panels[1].set(title="Greedy, on unseen prompts", xlabel="Step", ylim=(0, 1.03))
    panels[1].legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rewards", description=__doc__)
    parser.add_argument("task", choices=("learn", "speed"))
    parser.add_argument("--turns", type=int, default=3, help="how many seeds (default: 3)")
    names = ["TRL", *REWARDS]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="for speed")
    parser.add_argument("--trl", type=json.loads, default={}, help=f"as JSON, changes to {Trl()}")
    parser.add_argument("--chart", metavar="FILE.svg", help="for learn")
    parser.add_argument("--folder", type=Path, help="an empty folder in which to keep the files")
    parser.add_argument("--alone", choices=names, help=argparse.SUPPRESS)
    parser.add_argument("--seed", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gptmesh-benchmark-") as scratch:
        folder = (args.folder or Path(scratch)).resolve()
        if args.alone:
            _measure_alone(args.alone, folder, Trl(**args.trl), args.seed)
        elif args.task == "speed":
            speed(folder, args.turns, args.only, Trl(**args.trl))
        else:
            learn(folder, args.turns, args.chart)


if __name__ == "__main__":
    main()
