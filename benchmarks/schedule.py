"""Which jobs run, and in what order."""

from collections.abc import Collection, Iterator, Sequence

from benchmarks import machine
from benchmarks.contender import DECODE_BATCHES, SMOLLM, WEIGHT_DTYPES, Shape
from benchmarks.jobs import DECODERS, LLAMA_CPP, OURS, Job, like_dtype, trainers_of

TASKS = ("train", "score", "decode", "prompt", "startup")


def schedule(
    tasks: Collection[str],
    shapes: Sequence[Shape],
    contenders: Sequence[str],
    turns: int,
    weight_dtypes: Collection[str] = WEIGHT_DTYPES,
    batches: Sequence[int] = DECODE_BATCHES,
    models: Sequence[str] = (SMOLLM,),
    precisions: Sequence[str] = ("float32",),
    peer_precisions: Sequence[str] = ("float32",),
) -> Iterator[Job]:
    """Every contender takes one turn before any takes its next, so that drift hits all alike."""
    step_tasks = [task for task in ("train", "score") if task in tasks]
    if "startup" in tasks and "train" not in tasks:  # Training gives that figure on its way.
        step_tasks.append("startup")
    cases = [("decode", batch) for batch in batches] + [("prompt", 1)]
    decoding = [
        Job(task, name, batch=batch, weight_dtype=held, model=model)
        for model in models
        for name, held in _decoders(contenders, weight_dtypes)
        for task, batch in cases
        if task in tasks
    ]
    for turn in range(turns):
        stepping = [
            Job(
                task,
                name,
                shape,
                cold=name != "torch.compile" or not turn or task == "startup",
                precision=precision,
            )
            for shape in shapes
            for task in step_tasks
            for name in contenders
            if name in trainers_of(shape) and not (shape.init_from and task == "score")
            for precision in (
                ["float32"] if task == "score" else precisions if name == OURS else peer_precisions
            )
        ]
        if any(job.task != "startup" for job in stepping):
            yield from (Job("product", library) for library in machine.PRODUCTS)
        yield from stepping
        if any(job.task == "decode" and job.batch == 1 for job in decoding):
            yield Job("bandwidth", "NumPy")
        yield from decoding


def _decoders(contenders: Sequence[str], wanted: Collection[str]) -> list[tuple[str, str]]:
    """Each contender with each type that it holds. Those that are compared are neighbours."""
    pairs = [
        (name, held)
        for dtype in WEIGHT_DTYPES
        for name in contenders
        if dtype in wanted and name in (*DECODERS, LLAMA_CPP) and (held := like_dtype(name, dtype))
    ]
    return list(dict.fromkeys(pairs))
