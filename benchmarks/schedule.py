"""Which jobs run, and in what order."""

from collections.abc import Collection, Iterator, Sequence

from benchmarks import machine
from benchmarks.contender import DECODE_BATCHES, WEIGHT_DTYPES, Shape, peer_dtype
from benchmarks.jobs import LLAMA_CPP, OURS, Job, trainers_of

TASKS = ("train", "score", "decode", "startup")


def schedule(
    tasks: Collection[str],
    shapes: Sequence[Shape],
    contenders: Sequence[str],
    turns: int,
    weight_dtypes: Collection[str] = WEIGHT_DTYPES,
    batches: Sequence[int] = DECODE_BATCHES,
) -> Iterator[Job]:
    """Every contender takes one turn before any takes its next, so that drift hits all alike."""
    step_tasks = [task for task in ("train", "score") if task in tasks]
    if "startup" in tasks and "train" not in tasks:  # Training gives that figure on its way.
        step_tasks.append("startup")
    decoding = [
        Job("decode", name, batch=batch, weight_dtype=weight_dtype)
        for batch in (batches if "decode" in tasks else ())
        for name in contenders
        for weight_dtype in _weight_dtypes_of(name, batch, weight_dtypes)
    ]
    for turn in range(turns):
        stepping = [
            Job(task, name, shape, cold=name != "torch.compile" or not turn or task == "startup")
            for shape in shapes
            for task in step_tasks
            for name in contenders
            if name in trainers_of(shape) and not (shape.init_from and task == "score")
        ]
        if any(job.task != "startup" for job in stepping):
            yield from (Job("product", library) for library in machine.PRODUCTS)
        yield from stepping
        if any(job.batch == 1 for job in decoding):
            yield Job("bandwidth", "NumPy")
        yield from decoding


def _weight_dtypes_of(name: str, batch: int, wanted: Collection[str]) -> list[str]:
    """Those of ours that are wanted, or those of a peer that they are set against."""
    if name == OURS:
        return [dtype for dtype in WEIGHT_DTYPES if dtype in wanted]
    offered = {"transformers": ["float32"], LLAMA_CPP: ["float32", "int8"] if batch == 1 else []}
    return [dtype for dtype in offered.get(name, []) if dtype in map(peer_dtype, wanted)]
