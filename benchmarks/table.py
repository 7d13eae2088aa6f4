"""Results as Markdown."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Collection, Iterator, Sequence

from benchmarks.agreement import disagreements
from benchmarks.contender import (
    DECODED,
    LONG_PROMPT_TOKENS,
    NEW_TOKENS,
    PROMPT_TOKENS,
    SMOLLM,
    SMOLLM_ADAPTERS,
    SMOLLM_FULL,
    WEIGHT_DTYPES,
)
from benchmarks.jobs import CONTENDERS, OURS, Job, Result, like_dtype
from benchmarks.machine import PRODUCT_SIZE

# SmolLM2 was published in bfloat16, which `auto` keeps. Blocks of integers have scales too,
# which are left out so that no share is overstated.
_BYTES_PER_WEIGHT = {"float32": 4, "auto": 2, "int8": 1, "int4": 0.5}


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
    _Measure("Reading a prompt, tokens/s", "prompt", ("prompt",), "tokens_per_second"),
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
    failures += [
        f"{result.job.contender} was built without {', '.join(lacks)}, which this processor has"
        for result in results
        if (lacks := result.figures.get("lacks"))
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
        if of_case[0].job.batch:
            yield from ((f"{case}, {dtype}", alike) for dtype, alike in _like_with_like(of_case))
        else:
            yield from ((case + title, pair) for title, pair in _by_precision(of_case))


def _by_precision(results: Sequence[Result]) -> Iterator[tuple[str, list[Result]]]:
    """A row for each of our precisions against each of the peers'. Only float32's has no title."""
    ours: dict[str, list[Result]] = {}
    peers: dict[str, list[Result]] = {}
    for result in results:
        side = ours if result.job.contender == OURS else peers
        side.setdefault(result.job.precision, []).append(result)
    if not (ours and peers):
        yield from ((f", {x}" * (x != "float32"), own) for x, own in (ours or peers).items())
    for own, theirs in itertools.product(ours, peers):
        if own == theirs == "float32":
            yield "", ours[own] + peers[theirs]
        elif own != "float32" or len(ours) == 1:
            yield f", {own} against {theirs}", ours[own] + peers[theirs]


def _like_with_like(results: Sequence[Result]) -> Iterator[tuple[str, list[Result]]]:
    """A row for each of our types, and for a peer's that none of those is set against."""
    ours = [result for result in results if result.job.contender == OURS]
    peers = [result for result in results if result.job.contender != OURS]

    def is_like(peer: Result, dtype: str) -> bool:
        return peer.job.weight_dtype == like_dtype(peer.job.contender, dtype)

    alone = [x for x in peers if not any(is_like(x, own.job.weight_dtype) for own in ours)]
    for dtype in WEIGHT_DTYPES:
        if any(result.job.weight_dtype == dtype for result in ours + alone):
            own = [result for result in ours if result.job.weight_dtype == dtype]
            yield dtype, own + [peer for peer in peers if is_like(peer, dtype)]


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
    medians, bounds, cells = {}, {}, []
    timed_out = {result.job.contender for result in results if "time_limit" in result.figures}
    for name in names:
        own = [result for result in results if result.job.contender == name]
        if (median := _median(measure, own)) is not None:
            medians[name] = median
            share = f" ({median / limits[name]:.0%})" if limits.get(name) else ""
            cells.append(f"{median / measure.unit:,.{measure.decimals}f}{share}")
        elif any(result.error for result in own):
            cells.append("failed")
        elif measure.is_speed and (ended := [x.figures for x in own if "time_limit" in x.figures]):
            if bound := max(x.get("most_tokens_per_second", 0) for x in ended):
                bounds[name] = bound
                cells.append(f"slower than {math.ceil(bound):,}")
            else:
                cells.append(f"no step in {ended[0]['time_limit']:.0f} s")
        else:
            cells.append("not on PATH" if any(not result.figures for result in own) else "")
    ours = medians.pop(OURS, None)
    medians |= bounds
    if ours is None or not medians:
        return [*cells, ""]
    best = (max if measure.is_speed else min)(medians, key=medians.__getitem__)
    ratio = f"{'over ' * (best in bounds)}{ours / medians[best]:.2f} ({best})"
    if unknown := sorted(timed_out - medians.keys()):
        ratio = f"incomplete: {ratio}, without {' and '.join(unknown)}"
    return [*cells, ratio]


def _limit(job: Job, peak_flops: float, bandwidth: float) -> float:
    """The most tokens per second that the machine allows; 0 where no simple bound holds."""
    if job.shape is None:
        if (job.task, job.batch) != ("decode", 1) or job.model not in DECODED:
            return 0.0
        # A lone token must read every matrix once.
        return bandwidth / (DECODED[job.model].matrix_weights * _BYTES_PER_WEIGHT[job.weight_dtype])
    return peak_flops / job.shape.training_flops_per_token * (3 if job.task == "score" else 1)


def _best(results: Sequence[Result], task: str, figure: str) -> dict[str, float]:
    """Each library's best turn, the fastest library first."""
    best: dict[str, float] = {}
    measured = [result for result in results if result.job.task == task and not result.error]
    for result in sorted(measured, key=lambda result: -result.figures[figure]):
        best.setdefault(result.job.contender, result.figures[figure])
    return best


def _notes(results: Sequence[Result], products: dict[str, float], bandwidth: float) -> list[str]:
    notes = [
        "Figures are medians over turns. Training and scoring are in float32, unless a row names "
        "gptmesh's precision against the peers'. Start-up is with cold compiler caches."
    ]
    if chosen := {x.precision for x in results if x.job.precision == "auto" and not x.error}:
        notes.append(f"gptmesh's `auto` precision chose {' and '.join(sorted(chosen))}.")
    if products:
        rates = ", ".join(f"{library} {flops / 1e9:.0f}" for library, flops in products.items())
        notes.append(
            "Percentages for training and scoring are useful FLOP/s as a share of the best "
            f"{PRODUCT_SIZE:,}² matrix product in float32. In GFLOP/s: {rates}."
        )
    if any(result.job.batch for result in results):
        notes.append(
            f"Decoding is greedy, with {SMOLLM} unless a row names a model: {NEW_TOKENS} new "
            f"tokens after a prompt of {PROMPT_TOKENS}, whose time does not count. A prompt that "
            f"is only read has {LONG_PROMPT_TOKENS} tokens. Rows are named after gptmesh's "
            "`weight_dtype`, whose `auto` holds SmolLM2 in bfloat16, as it was published. "
            "transformers holds float32, and llama.cpp as many bits as gptmesh."
        )
    if settings := [
        f"{x.job.task}, {x.job.case}: {x.figures['settings'].strip()}"
        for x in results
        if "settings" in x.figures
    ]:
        notes.append(f"llama.cpp's fastest settings were: {'; '.join(dict.fromkeys(settings))}.")
    for build in dict.fromkeys(result.figures.get("build") for result in results):
        if build:
            notes.append(f"llama.cpp's speed depends on its build, which here has: {build}.")
    if bandwidth:
        notes.append(
            f"Memory reads at {bandwidth / 1e9:.1f} GB/s. Percentages for decoding at batch 1 are "
            "shares of the speed at which that reads the contender's own weights."
        )
    return notes
