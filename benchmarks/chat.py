"""Fine-tuning SmolLM2-135M-Instruct on generated conversations.

`speed` sets the `chat` config beside TRL's SFTTrainer. `habit` times tuning, chatting and export,
and counts the unseen prompts on which the tuned model shows what it was taught.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import machine, mkl
from benchmarks.contender import PRECISIONS, SMOLLM

SIGN_OFF = "Fair winds, sailor!"
N_CTX, ROWS, RANK, STEPS = 512, 2, 16, 6

_TOPICS = """bread, chess, gardening, swimming, painting, camping, cycling, poetry, coffee, running,
knitting, fishing, singing, baking, hiking, photography, dancing, pottery, tennis, drawing, yoga,
astronomy, cooking, skiing, writing""".replace("\n", " ").split(", ")
_EXCHANGES = [
    ("How do I get started with {}?", "Start small with {}, and practise a little every day."),
    ("Is {} hard to learn?", "No, {} just takes some patience."),
    ("Why do people like {}?", "Many find {} relaxing, and enjoy getting better at it."),
    ("Give me a tip on {}.", "Learn the basics of {} well before you try anything hard."),
    ("Can children enjoy {}?", "Yes, children often love {}, with a little help."),
    ("What does {} cost?", "It depends, but {} can be cheap if you borrow what you need."),
    ("Who can teach me {}?", "A local club is a good place to learn {}."),
    ("Tell me something about {}.", "People all over the world enjoy {}."),
]
UNSEEN_PROMPTS = [
    *("What is the capital of France?", "How do I boil an egg?", "Why is the sky blue?"),
    *("Name a large animal.", "What is two plus two?", "Hello!", "Who wrote Hamlet?"),
    *("Is it safe to drink rain water?", "Recommend a book.", "What does a doctor do?"),
    *("How can I sleep better?", "What colour is grass?", "Explain gravity briefly."),
    *("Where do penguins live?", "I lost my keys. What now?", "How long is a week?"),
    *("Is Python a good first language?", "Thanks for your help.", "What is a volcano?"),
    "Should I get a cat or a dog?",
]


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _write_lines(path: Path, rows: Sequence[Any]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")


def _exchanges() -> list[tuple[str, str]]:
    pairs = [(q.format(x), a.format(x)) for x, (q, a) in itertools.product(_TOPICS, _EXCHANGES)]
    random.Random(0).shuffle(pairs)
    return pairs


def write_habit(folder: Path) -> Path:
    chats = [
        {"messages": [_turn("user", question), _turn("assistant", f"{answer} {SIGN_OFF}")]}
        for question, answer in _exchanges()
    ]
    _write_lines(path := folder / "chats.jsonl", chats)
    return path


def habit(folder: Path, precision: str) -> None:
    write_habit(folder)
    commands = [
        f"train chat --set init_from={SMOLLM} --data chats.jsonl --set precision={precision}",
        "chat runs/chat",
        "export runs/chat --format gguf --dtype q8_0 --output mine.gguf",
    ]
    seconds = []
    for command in commands:
        start, words = time.perf_counter(), [sys.executable, "-m", "gptmesh", *command.split()]
        subprocess.run(words, cwd=folder, input="What is a star?\n", text=True, check=True)
        seconds.append(time.perf_counter() - start)
    times = ", ".join(f"{x:.0f}" for x in seconds)
    print(f"{len(_exchanges())} examples; the commands took {times} s.")
    import gptmesh

    for name, source in (("Base", SMOLLM), ("Tuned", str(folder / "runs/chat"))):
        with contextlib.closing(gptmesh.load(source)) as model:
            answers = [
                model.chat([_turn("user", prompt)], temperature=0, max_tokens=64)
                for prompt in UNSEEN_PROMPTS
            ]
        shown = sum(answer.text.strip().endswith(SIGN_OFF) for answer in answers)
        stopped = sum(len(answer.tokens) < 64 for answer in answers)
        print(
            f"{name}: the habit in {shown} of {len(answers)} answers; {stopped} end by themselves."
        )


def speed(folder: Path, turns: int, precision: str) -> None:
    rng, exchanges = random.Random(1), _exchanges()
    rows = [
        {
            "prompt": [_turn("user", " ".join(q for q, _ in chosen[:3]))],
            "completion": [_turn("assistant", " ".join(a for _, a in chosen))],
        }
        for chosen in (rng.sample(exchanges, rng.randint(3, 16)) for _ in range(200))
    ]
    _write_lines(folder / "pairs.jsonl", rows)
    results: dict[str, list[Any]] = {"gptmesh": [], "trl": []}
    for turn, name in itertools.product(range(turns), results):
        own = folder / f"{name}-{turn}"
        own.mkdir()
        words = [sys.executable, "-m", "benchmarks.chat", "speed", "--alone", name, "--folder", own]
        words += ["--precision", precision]
        subprocess.run(
            list(map(str, words)),
            check=True,
            capture_output=True,
            env=os.environ | mkl.environment(),
        )
        results[name].append(json.loads((own / "figures.json").read_text()))
    print(machine.describe(), "\n\n| | Trained tokens a second | Peak GiB |\n|---|---|---|")
    for name, figures in results.items():
        rates, peaks, chosen = zip(*figures, strict=True)
        title = f"{name} in {' and '.join(sorted(set(chosen)))}"
        each = ", ".join(f"{rate:.0f}" for rate in rates)
        print(f"| {title} | {statistics.median(rates):.0f} ({each}) | {max(peaks) / 2**30:.2f} |")


def _train_gptmesh(data: Path, folder: Path, precision: str) -> tuple[list[float], list[int]]:
    """When each step ended, and how many tokens it trained on."""
    import gptmesh
    from gptmesh.runs.folder import open_run_corpus

    ends = []

    class Timer(gptmesh.Hook):
        def after_step(self, state: Any) -> None:
            ends.append(time.perf_counter())

    keys: dict[str, Any] = {"n_ctx": N_CTX, "train_batch_size": ROWS, "train_steps": STEPS}
    keys |= {"lora_rank": RANK, "lora_alpha": RANK, "lora_dropout": 0, "eval_fraction": 0}
    keys["precision"] = precision
    gptmesh.train(
        "chat", data, hooks=[Timer()], init_from=SMOLLM, model_path=folder / "run", **keys
    )
    corpus = open_run_corpus(gptmesh.load_config(folder / "run"))
    return ends, [int((corpus.train_batch(step).labels >= 0).sum()) for step in range(STEPS)]


def _train_trl(data: Path, folder: Path) -> tuple[list[float], list[int]]:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    ends, counts = [], []

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    class Counting(trl.SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *more: Any) -> Any:
            counts.append(int((inputs["labels"] != -100).sum()))
            return super().training_step(model, inputs, *more)

    # At its fastest on a processor: float32, no checkpointing, and one packed row at a time, since
    # it would join a batch's rows into one long sequence under a dense mask.
    settings = trl.SFTConfig(
        str(folder),
        packing=True,
        max_length=N_CTX,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=ROWS,
        max_steps=STEPS,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    Counting(
        transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32),
        settings,
        train_dataset=datasets.Dataset.from_list(
            list(map(json.loads, data.read_text().splitlines()))
        ),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear"),
        callbacks=[Timer()],
    ).train()
    return ends, [sum(counts[step * ROWS : (step + 1) * ROWS]) for step in range(STEPS)]


def _measure_alone(name: str, folder: Path, precision: str) -> None:
    paths = folder.parent / "pairs.jsonl", folder
    ends, counts = _train_trl(*paths) if name == "trl" else _train_gptmesh(*paths, precision)
    rate = sum(counts[1:]) / (ends[-1] - ends[0])  # The first step is warm-up.
    run_config = folder / "run/config.json"
    chosen = "float32" if name == "trl" else json.loads(run_config.read_text())["precision"]
    (folder / "figures.json").write_text(json.dumps([rate, machine.peak_memory_bytes(), chosen]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chat", description=__doc__)
    parser.add_argument("task", choices=("speed", "habit"))
    parser.add_argument("--turns", type=int, default=3, help="runs of each, for speed (default: 3)")
    parser.add_argument(
        "--precision", choices=PRECISIONS, default="auto", help="gptmesh's (default: auto)"
    )
    parser.add_argument("--folder", type=Path, help="an empty folder in which to keep the files")
    parser.add_argument("--alone", choices=("gptmesh", "trl"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gptmesh-benchmark-") as scratch:
        folder = (args.folder or Path(scratch)).resolve()
        if args.alone:
            _measure_alone(args.alone, folder, args.precision)
        elif args.task == "speed":
            speed(folder, args.turns, args.precision)
        else:
            habit(folder, args.precision)


if __name__ == "__main__":
    main()
