"""Which jobs run, and in what order."""

from collections.abc import Collection, Iterator, Sequence

from benchmarks import machine
from benchmarks.contender import DECODE_BATCHES, Shape
from benchmarks.jobs import DECODERS, TRAINERS, Job

TASKS = ("train", "score", "decode", "startup")


def schedule(
    tasks: Collection[str], shapes: Sequence[Shape], contenders: Sequence[str], turns: int
) -> Iterator[Job]:
    """Every contender takes one turn before any takes its next, so that drift hits all alike."""
    trainers = [name for name in contenders if name in TRAINERS]
    decoders = [name for name in contenders if name in DECODERS]
    step_tasks = [task for task in ("train", "score") if task in tasks]
    if "startup" in tasks and "train" not in tasks:  # Training gives that figure on its way.
        step_tasks.append("startup")
    for turn in range(turns):
        if trainers and ("train" in tasks or "score" in tasks):
            yield from (Job("product", library) for library in machine.PRODUCTS)
        for shape in shapes:
            for task in step_tasks:
                for name in trainers:
                    warm = name == "torch.compile" and turn > 0 and task != "startup"
                    yield Job(task, name, shape, cold=not warm)
        if decoders and "decode" in tasks:
            yield Job("bandwidth", "NumPy")
            for batch in DECODE_BATCHES:
                yield from (Job("decode", name, batch=batch) for name in decoders)
