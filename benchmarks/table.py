"""Results as Markdown."""

import dataclasses
import statistics
from collections.abc import Collection, Sequence

from benchmarks.agreement import disagreements
from benchmarks.contender import DECODE_MODEL, NEW_TOKENS, PROMPT_TOKENS
from benchmarks.jobs import DECODERS, OURS, TRAINERS, Job, Result
from benchmarks.machine import PRODUCT_SIZE

# What one decoded token must read: all of GPT-Neo 125M in float32, but for its position table.
DECODE_WEIGHT_BYTES = 4 * (125_198_592 - 2048 * 768)


@dataclasses.dataclass(frozen=True)
class _Measure:
    title: str
    asked_by: str
    tasks: tuple[str, ...]
    figure: str
    unit: float = 1
    decimals: int = 0

    @property
    def is_speed(self) -> bool:
        return self.figure == "tokens_per_second"


_MEASURES = (
    _Measure("Training, tokens/s", "train", ("train",), "tokens_per_second"),
    _Measure("Scoring, tokens/s", "score", ("score",), "tokens_per_second"),
    _Measure("Decoding, tokens/s", "decode", ("decode",), "tokens_per_second", decimals=1),
    _Measure("Peak memory in training, GiB", "train", ("train",), "peak_memory_bytes", 2**30, 2),
    _Measure("Start to first step, s", "startup", ("train", "startup"), "startup_seconds", 1, 1),
)


def problems(results: Sequence[Result]) -> list[str]:
    """Whatever makes the table unfit to quote."""
    failures = [
        f"{result.job.task}, {result.job.case}: {result.job.contender} failed"
        for result in results
        if result.error
    ]
    return [*dict.fromkeys(failures), *disagreements(results)]


def render(results: Sequence[Result], tasks: Collection[str], machine: str) -> str:
    names = [
        name
        for name in TRAINERS | DECODERS
        if any(result.job.contender == name for result in results)
    ]
    products = _best(results, "product", "flops_per_second")
    bandwidth = max(_best(results, "bandwidth", "bytes_per_second").values(), default=0.0)
    peak = max(products.values(), default=0.0)
    header = ["Measure", "Case", *names, f"{OURS} ÷ best peer"]
    rows = [header, ["---", "---", *["--:"] * (len(header) - 2)]]
    for measure in _MEASURES:
        if measure.asked_by in tasks:
            relevant = [result for result in results if result.job.task in measure.tasks]
            for case in dict.fromkeys(result.job.case for result in relevant):
                of_case = [result for result in relevant if result.job.case == case]
                limit = _limit(of_case[0].job, peak, bandwidth) if measure.is_speed else 0.0
                rows.append([measure.title, case, *_cells(measure, of_case, names, limit)])
    paragraphs = [
        *(f"**INVALID: {problem}.**" for problem in problems(results)),
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        *_notes(products, bandwidth),
        machine,
    ]
    return "\n\n".join(paragraphs)


def _cells(
    measure: _Measure, results: Sequence[Result], names: Sequence[str], limit: float
) -> list[str]:
    medians, cells = {}, []
    for name in names:
        own = [result for result in results if result.job.contender == name]
        values = [
            result.figures[measure.figure]
            for result in own
            if not result.error and (result.job.cold or measure.figure != "startup_seconds")
        ]
        if values:
            medians[name] = median = statistics.median(values)
            share = f" ({median / limit:.0%})" if limit else ""
            cells.append(f"{median / measure.unit:,.{measure.decimals}f}{share}")
        else:
            cells.append("failed" if own else "")
    ours = medians.pop(OURS, None)
    if ours is None or not medians:
        return [*cells, ""]
    best = (max if measure.is_speed else min)(medians, key=medians.__getitem__)
    return [*cells, f"{ours / medians[best]:.2f} ({best})"]


def _limit(job: Job, peak_flops: float, bandwidth: float) -> float:
    """The most tokens per second that the machine allows; 0 where no simple bound holds."""
    if job.shape is None:
        return bandwidth / DECODE_WEIGHT_BYTES if job.batch == 1 else 0.0
    return peak_flops / job.shape.training_flops_per_token * (3 if job.task == "score" else 1)


def _best(results: Sequence[Result], task: str, figure: str) -> dict[str, float]:
    """Each library's best turn, the fastest library first."""
    best: dict[str, float] = {}
    measured = [result for result in results if result.job.task == task and not result.error]
    for result in sorted(measured, key=lambda result: -result.figures[figure]):
        best.setdefault(result.job.contender, result.figures[figure])
    return best


def _notes(products: dict[str, float], bandwidth: float) -> list[str]:
    notes = ["Figures are medians over turns, in float32. Start-up is with cold compiler caches."]
    if products:
        rates = ", ".join(f"{library} {flops / 1e9:.0f}" for library, flops in products.items())
        notes.append(
            "Percentages for training and scoring are useful FLOP/s as a share of the best "
            f"{PRODUCT_SIZE:,}² matrix product. In GFLOP/s: {rates}."
        )
    if bandwidth:
        notes.append(
            f"Decoding is greedy, with {DECODE_MODEL}: {NEW_TOKENS} new tokens after a prompt of "
            f"{PROMPT_TOKENS}, whose time counts. Memory reads at {bandwidth / 1e9:.1f} GB/s, "
            f"which allows {bandwidth / DECODE_WEIGHT_BYTES:.1f} tokens/s at batch 1; percentages "
            "there are shares of that."
        )
    return notes
