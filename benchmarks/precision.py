"""What narrow precisions cost in quality, and what int16 can gain on this processor."""

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import gptmesh
from benchmarks import chat, machine, recipes
from benchmarks.contender import PRECISIONS, SMOLLM
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.kernels import library
from gptmesh.mesh.precision import fastest_on_processor, int16_gain
from gptmesh.runs.checkpoints import Checkpoints

_MEAN = "/adam_m"
_TIMINGS = 9


def gradients_of(text: str, **keys: Any) -> tuple[float, dict[str, np.ndarray]]:
    """The loss and gradients of the first batch: with a beta1 of 0, Adam's mean is the gradient."""
    keys |= {"train_steps": 1, "warmup_steps": 0, "beta1": 0, "gradient_clipping": None}
    with tempfile.TemporaryDirectory() as run:
        result = gptmesh.train(keys | {"eval_fraction": 0}, text, model_path=run)
        saved = Checkpoints(run).latest(ONE_PROCESS)
        assert saved is not None
        means = {x.removesuffix(_MEAN): np.array(saved.read(x)) for x in saved.shapes if _MEAN in x}
    return result.metrics["train_loss"], means


def gradients(args: argparse.Namespace) -> None:
    """Each weight's gradient against float32's: the length of the difference over its own."""
    keys = {"init_from": args.model, "n_ctx": args.context, "train_batch_size": args.batch}
    loss, exact = gradients_of(args.text, **keys, precision="float32")
    print(f"{args.model}, {args.batch} x {args.context} tokens, {len(exact)} weights")
    print(f"float32: loss {loss:.5f}", flush=True)
    for precision in ("int16", "bfloat16"):
        loss, found = gradients_of(args.text, **keys, precision=precision)
        errors = {
            name: float(np.linalg.norm(found.pop(name) - right) / np.linalg.norm(right))
            for name, right in exact.items()
        }
        median, worst = statistics.median(errors.values()), max(errors, key=errors.__getitem__)
        print(
            f"{precision}: loss {loss:.5f}; the median error is {median:.3%}, "
            f"and the worst {errors[worst]:.3%} ({worst})",
            flush=True,
        )


def losses(args: argparse.Namespace) -> None:
    """The final validation losses of `shakespeare_char`, and of `benchmarks.chat`'s habit."""
    for config in args.configs:
        for precision in args.precision:
            overrides = [f"precision={precision}", *args.overrides]
            with tempfile.TemporaryDirectory() as folder:
                text = args.text
                if config == "chat":
                    text = str(chat.write_habit(Path(folder)))
                    overrides.append(f"init_from={SMOLLM}")
                run = recipes.train(text, config, overrides)
            loss = run.curve[-1][1]
            print(f"{config}, {precision}: {loss:.4f} after {run.seconds:.0f} s", flush=True)


def gains(args: argparse.Namespace) -> None:
    """The rate of each build's int16 inner loop over its float32 one's, which `auto` goes by."""
    print(machine.describe())
    for name in library.available():
        if name != library.TENSORFLOW:
            timed = [int16_gain.__wrapped__(name) for _ in range(_TIMINGS)]
            print(
                f"{name}: {statistics.median(timed):.2f} ({min(timed):.2f} to {max(timed):.2f}); "
                f"auto chooses {fastest_on_processor(name)}"
            )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    tasks, parsers = parser.add_subparsers(required=True, dest="task"), {}
    for task in (gradients, losses, gains):
        parsers[task] = tasks.add_parser(task.__name__, help=task.__doc__)
        parsers[task].set_defaults(run=task)
    for task in (gradients, losses):
        parsers[task].add_argument("text", metavar="TEXT_FILE")
    parsers[gradients].add_argument("--model", default=SMOLLM)
    parsers[gradients].add_argument("--context", type=int, default=512)
    parsers[gradients].add_argument("--batch", type=int, default=2)
    configs = ["shakespeare_char", "chat"]
    parsers[losses].add_argument("--configs", nargs="+", choices=configs, default=configs)
    parsers[losses].add_argument(
        "--precision", nargs="+", choices=PRECISIONS, default=["float32", "int16"]
    )
    parsers[losses].add_argument("--set", action="append", default=[], dest="overrides")
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except gptmesh.InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
