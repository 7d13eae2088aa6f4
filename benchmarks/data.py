"""Measures `prepare` against the tokenizer alone, its peak memory, and the time to seek a batch.

    python benchmarks/data.py TEXT [--tokenizer gpt2] [--megabytes 100 1000]

TEXT is repeated to each size, as one file, in a temporary folder.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tokenizers

from gptmesh.config import Config
from gptmesh.data import load_tokenizer, open_corpus, prepare, read_text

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


def compare_speed(path: Path, spec: str) -> None:
    """The library gets its text in memory, ready cut, and its ids are not even read."""
    tokenizer, text = load_tokenizer(spec), read_text(str(path))
    library = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    texts = [text[i : i + DOCUMENT_CHARACTERS] for i in range(0, len(text), DOCUMENT_CHARACTERS)]
    library_times, our_times = [], []
    for number in range(ROUNDS):
        start = time.perf_counter()
        for i in range(0, len(texts), DOCUMENTS_PER_BATCH):
            library.encode_batch(texts[i : i + DOCUMENTS_PER_BATCH], add_special_tokens=False)
        middle = time.perf_counter()
        prepare(path, path.with_suffix(f".{number}"), tokenizer)
        library_times.append(middle - start)
        our_times.append(time.perf_counter() - middle)
    megabytes = path.stat().st_size / 1e6
    theirs, ours = (megabytes / statistics.median(times) for times in (library_times, our_times))
    print(f"encode_batch {theirs:.2f} MB/s, prepare {ours:.2f} MB/s: ratio {ours / theirs:.2f}")


def prepare_and_report_memory(path: Path, output: Path, spec: str) -> None:
    """Runs in a process of its own, so that the peak is this job's. Needs Linux."""
    start = time.perf_counter()
    prepare(path, output, spec)
    seconds = time.perf_counter() - start
    # Unlike getrusage, this does not inherit the peak of the parent process.
    peak_kib = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    print(
        f"{path.stat().st_size / 1e6:,.0f} MB of text: {seconds:.1f} s, "
        f"peak memory {peak_kib / 1024:,.0f} MiB",
        flush=True,
    )


def compare_seeks(prepared: Path, cache: Path) -> None:
    config = Config.from_dict({"n_ctx": 64, "train_batch_size": 12, "datasets": [str(prepared)]})
    start = time.perf_counter()
    open_corpus(config, str(cache))
    print(f"first opening, which builds the index: {time.perf_counter() - start:.2f} s")
    for step in (10, 1_000_000):
        times = []
        for _ in range(5 * ROUNDS):
            start = time.perf_counter()
            open_corpus(config, str(cache)).train_batch(step)
            times.append(time.perf_counter() - start)
        print(f"open and read step {step:,}: {statistics.median(times) * 1000:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", metavar="TEXT")
    parser.add_argument("--tokenizer", default="gpt2")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--speed-megabytes", type=float, default=20)
    args = parser.parse_args()
    text = read_text(args.text)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        sample = write_repeated(text, args.speed_megabytes, folder / "speed.txt")
        compare_speed(sample, args.tokenizer)
        for number, megabytes in enumerate(args.megabytes):
            path = write_repeated(text, megabytes, folder / "memory.txt")
            output = folder / f"prepared-{number}"
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                process.submit(prepare_and_report_memory, path, output, args.tokenizer).result()
        compare_seeks(output, folder / "index")


if __name__ == "__main__":
    main()
