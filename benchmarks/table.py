"""Results as Markdown."""

import dataclasses
import statistics
from collections.abc import Collection, Iterator, Sequence

from benchmarks.agreement import disagreements
from benchmarks.contender import (
    NEW_TOKENS,
    PROMPT_TOKENS,
    SMOLLM,
    SMOLLM_ADAPTERS,
    SMOLLM_FULL,
    WEIGHT_DTYPES,
    peer_dtype,
)
from benchmarks.jobs import CONTENDERS, OURS, Job, Result
from benchmarks.machine import PRODUCT_SIZE

# SmolLM2 was published in bfloat16, which `auto` keeps. Blocks of int8 have scales too, which
# are left out so that no share is overstated.
_BYTES_PER_WEIGHT = {"float32": 4, "auto": 2, "int8": 1}


@dataclasses.dataclass(frozen=True)
class _Measure:
    title: str
    asked_by: str
    tasks: tuple[str, ...]
    figure: str
    unit: float = 1
    decimals: int = 0
    only_ours: bool = False

    @property
    def is_speed(self) -> bool:
        return self.figure == "tokens_per_second"


_TRAINING = _Measure("Training, tokens/s", "train", ("train",), "tokens_per_second")
_STARTUP = _Measure(
    "Start to first step, s", "startup", ("train", "startup"), "startup_seconds", 1, 1
)
_MEASURES = (
    _TRAINING,
    _Measure("Scoring, tokens/s", "score", ("score",), "tokens_per_second"),
    _Measure("Decoding, tokens/s", "decode", ("decode",), "tokens_per_second", decimals=1),
    _Measure("Peak memory in training, GiB", "train", ("train",), "peak_memory_bytes", 2**30, 2),
    _STARTUP,
    dataclasses.replace(
        _STARTUP,
        title="The same beyond TensorFlow's import, s",
        figure="own_startup_seconds",
        only_ours=True,
    ),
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
    names = [name for name in CONTENDERS if any(result.job.contender == name for result in results)]
    products = _best(results, "product", "flops_per_second")
    bandwidth = max(_best(results, "bandwidth", "bytes_per_second").values(), default=0.0)
    peak = max(products.values(), default=0.0)
    header = ["Measure", "Case", *names, f"{OURS} ÷ best peer"]
    rows = [header, ["---", "---", *["--:"] * (len(header) - 2)]]
    for measure in _MEASURES:
        if measure.asked_by not in tasks:
            continue
        for case, compared in _cases(measure, results):
            limits = {
                result.job.contender: _limit(result.job, peak, bandwidth)
                for result in compared
                if measure.is_speed
            }
            rows.append([measure.title, case, *_cells(measure, compared, names, limits)])
        if measure is _TRAINING and any(gains := [_adapters_gain(results, name) for name in names]):
            rows.append(["Adapters' speed ÷ full speed", SMOLLM_FULL.name, *gains, ""])
    paragraphs = [
        *(f"**INVALID: {problem}.**" for problem in problems(results)),
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        *_notes(results, products, bandwidth),
        machine,
    ]
    return "\n\n".join(paragraphs)


def _cases(measure: _Measure, results: Sequence[Result]) -> Iterator[tuple[str, list[Result]]]:
    """The title of each row of a measure, and the results that it compares."""
    relevant = [
        result
        for result in results
        if result.job.task in measure.tasks
        and (result.job.contender == OURS or not measure.only_ours)
    ]
    for case in dict.fromkeys(result.job.case for result in relevant):
        of_case = [result for result in relevant if result.job.case == case]
        if of_case[0].job.task == "decode":
            yield from ((f"{case}, {dtype}", alike) for dtype, alike in _like_with_like(of_case))
        else:
            yield case, of_case


def _like_with_like(results: Sequence[Result]) -> Iterator[tuple[str, list[Result]]]:
    """A row for each of our types, and for a peer's that none of those is set against."""
    ours = [result for result in results if result.job.contender == OURS]
    peers = [result for result in results if result.job.contender != OURS]
    opposed = {peer_dtype(result.job.weight_dtype) for result in ours}
    for dtype in WEIGHT_DTYPES:
        own = [result for result in ours if result.job.weight_dtype == dtype]
        alike = [result for result in peers if result.job.weight_dtype == peer_dtype(dtype)]
        if own or (alike and dtype == peer_dtype(dtype) and dtype not in opposed):
            yield dtype, own + alike


def _median(measure: _Measure, results: Sequence[Result]) -> float | None:
    values = [
        result.figures[measure.figure]
        for result in results
        if measure.figure in result.figures and (result.job.cold or measure is not _STARTUP)
    ]
    return statistics.median(values) if values else None


def _adapters_gain(results: Sequence[Result], name: str) -> str:
    full, adapters = (
        _median(
            _TRAINING, [result for result in results if result.job == Job("train", name, shape)]
        )
        for shape in (SMOLLM_FULL, SMOLLM_ADAPTERS)
    )
    return f"{adapters / full:.2f}" if full and adapters else ""


def _cells(
    measure: _Measure, results: Sequence[Result], names: Sequence[str], limits: dict[str, float]
) -> list[str]:
    medians, cells = {}, []
    for name in names:
        own = [result for result in results if result.job.contender == name]
        if (median := _median(measure, own)) is not None:
            medians[name] = median
            share = f" ({median / limits[name]:.0%})" if limits.get(name) else ""
            cells.append(f"{median / measure.unit:,.{measure.decimals}f}{share}")
        elif any(result.error for result in own):
            cells.append("failed")
        else:
            cells.append("not on PATH" if any(not result.figures for result in own) else "")
    ours = medians.pop(OURS, None)
    if ours is None or not medians:
        return [*cells, ""]
    best = (max if measure.is_speed else min)(medians, key=medians.__getitem__)
    return [*cells, f"{ours / medians[best]:.2f} ({best})"]


def _limit(job: Job, peak_flops: float, bandwidth: float) -> float:
    """The most tokens per second that the machine allows; 0 where no simple bound holds."""
    if job.shape is None:
        return _decoding_limit(job.weight_dtype, bandwidth) if job.batch == 1 else 0.0
    return peak_flops / job.shape.training_flops_per_token * (3 if job.task == "score" else 1)


def _decoding_limit(weight_dtype: str, bandwidth: float) -> float:
    """A lone token must read every matrix once."""
    return bandwidth / (SMOLLM_FULL.matrix_weights * _BYTES_PER_WEIGHT[weight_dtype])


def _best(results: Sequence[Result], task: str, figure: str) -> dict[str, float]:
    """Each library's best turn, the fastest library first."""
    best: dict[str, float] = {}
    measured = [result for result in results if result.job.task == task and not result.error]
    for result in sorted(measured, key=lambda result: -result.figures[figure]):
        best.setdefault(result.job.contender, result.figures[figure])
    return best


def _notes(results: Sequence[Result], products: dict[str, float], bandwidth: float) -> list[str]:
    notes = [
        "Figures are medians over turns. Training and scoring are in float32. Start-up is with "
        "cold compiler caches."
    ]
    if products:
        rates = ", ".join(f"{library} {flops / 1e9:.0f}" for library, flops in products.items())
        notes.append(
            "Percentages for training and scoring are useful FLOP/s as a share of the best "
            f"{PRODUCT_SIZE:,}² matrix product. In GFLOP/s: {rates}."
        )
    if any(result.job.task == "decode" for result in results):
        notes.append(
            f"Decoding is greedy, with {SMOLLM}: {NEW_TOKENS} new tokens after a prompt of "
            f"{PROMPT_TOKENS}, whose time does not count. Rows are named after gptmesh's "
            "`weight_dtype`. Its default, `auto`, holds this model in bfloat16, as it was "
            "published. Peers hold float32, but in `int8` rows, where llama.cpp has Q8_0."
        )
    for build in dict.fromkeys(result.figures.get("build") for result in results):
        if build:
            notes.append(f"llama.cpp's speed depends on its build, which here has: {build}.")
    if bandwidth:
        limits = ", ".join(
            f"{_decoding_limit(dtype, bandwidth):.1f} at {8 * size} bits a weight"
            for dtype, size in _BYTES_PER_WEIGHT.items()
        )
        notes.append(
            f"Memory reads at {bandwidth / 1e9:.1f} GB/s, which allows these tokens/s at batch 1: "
            f"{limits}. Percentages there are shares of the limit for the contender's own weights."
        )
    return notes
