"""Measures `prepare` against the tokenizer alone, its peak memory, and the time to seek a batch.

    python -m benchmarks.data TEXT [--tokenizer gpt2] [--megabytes 100 1000]

TEXT is repeated to each size, in a temporary folder.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import tokenizers

from benchmarks.isolation import cost_of
from gptmesh import ownership
from gptmesh.config import Config
from gptmesh.data import open_corpus, prepare
from gptmesh.text_files import read_text
from gptmesh.tokenizer import load_tokenizer

ROUNDS = 3
DOCUMENT_CHARACTERS = 4000
DOCUMENTS_PER_BATCH = 1000


def write_repeated(text: str, megabytes: float, path: Path) -> Path:
    content = text.encode()
    whole, rest = divmod(int(megabytes * 1e6), len(content))
    with path.open("wb") as file:
        for _ in range(whole):
            file.write(content)
        file.write(content[:rest].decode(errors="ignore").encode())
    return path


def median_seconds(jobs: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Each job's CPU and wall time. They take turns, so that a slow spell falls on all."""
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            cpu, wall = time.process_time(), time.perf_counter()
            job()
            times[name].append((time.process_time() - cpu, time.perf_counter() - wall))
    return {
        name: [statistics.median(clock) for clock in zip(*pairs, strict=True)]
        for name, pairs in times.items()
    }


def compare_speed(path: Path, spec: str) -> None:
    """The library gets its text in memory, ready cut, and its ids are not even read."""
    tokenizer, text = load_tokenizer(spec), read_text(str(path))
    library = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    texts = [text[i : i + DOCUMENT_CHARACTERS] for i in range(0, len(text), DOCUMENT_CHARACTERS)]
    lines, output = path.with_suffix(".jsonl"), str(path.with_suffix(""))
    lines.write_text("".join(json.dumps({"text": document}) + "\n" for document in texts))

    def encode() -> None:
        for i in range(0, len(texts), DOCUMENTS_PER_BATCH):
            library.encode_batch_fast(texts[i : i + DOCUMENTS_PER_BATCH], add_special_tokens=False)

    def prepare_from(source: Path) -> None:
        prepare(source, output, tokenizer)
        ownership.remove(output, ownership.PREPARED)

    jobs: dict[str, Callable[[], object]] = {
        "encode_batch_fast": encode,
        "prepare, one text file": lambda: prepare_from(path),
        "prepare, JSON Lines": lambda: prepare_from(lines),
    }
    times, megabytes = median_seconds(jobs, ROUNDS), path.stat().st_size / 1e6
    their_cpu, their_wall = times["encode_batch_fast"]
    for name, (cpu, wall) in times.items():
        print(
            f"{name}: {megabytes / cpu:.2f} MB per CPU second ({their_cpu / cpu:.0%}), "
            f"{megabytes / wall:.2f} MB/s ({their_wall / wall:.0%})"
        )


def compare_seeks(prepared: Path, cache: Path) -> None:
    config = Config.from_dict({"n_ctx": 64, "train_batch_size": 12, "datasets": [str(prepared)]})
    print(f"opening without the stored index, which scans: {cost_of(open_corpus, config, None)}")
    corpus, steps = open_corpus(config, str(cache)), iter(range(10**9))
    jobs: dict[str, Callable[[], object]] = {
        "open and read step 10": lambda: open_corpus(config, str(cache)).train_batch(10),
        "open and read step 1,000,000": lambda: open_corpus(config, str(cache)).train_batch(10**6),
        "read a further step": lambda: corpus.train_batch(next(steps)),
    }
    for name, (cpu, _) in median_seconds(jobs, 5 * ROUNDS).items():
        print(f"{name}: {cpu * 1000:.1f} ms of CPU")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", metavar="TEXT")
    parser.add_argument("--tokenizer", default="gpt2", help="for speed")
    parser.add_argument("--speed-megabytes", type=float, default=20)
    parser.add_argument("--memory-tokenizer", default="bytes", help="for memory and seeking")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    args = parser.parse_args()
    text = read_text(args.text)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        sample = write_repeated(text, args.speed_megabytes, folder / "speed.txt")
        compare_speed(sample, args.tokenizer)
        for number, megabytes in enumerate(args.megabytes):
            path = write_repeated(text, megabytes, folder / "memory.txt")
            output = folder / f"prepared-{number}"
            cost = cost_of(prepare, path, output, args.memory_tokenizer)
            print(f"prepare {megabytes:,.0f} MB: {cost}", flush=True)
        compare_seeks(output, folder / "index")


if __name__ == "__main__":
    main()
