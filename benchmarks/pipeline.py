"""A pipeline on two hosts with a core each: `python -m benchmarks.pipeline`.

The hosts are network namespaces. Every job runs on the `xla` engine, recomputes, and cuts the same
batch into microbatches of the same size. A shared machine's speed drifts, so in each round these
take one step in turn, and a figure is the median of the rounds' own:

- one process, on one core;
- two stages, and data parallelism, on an unlimited link;
- both on a link that is limited so that data parallelism just loses half its speed.

Then two stages take turns with two interleaved ones, for which the other jobs free their memory.
Before any round, the planner is given the flags that `gptmesh doctor` prints on those hosts, and
the link's limit.
"""

import argparse
import contextlib
import dataclasses
import os
import statistics
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks.contender import SHAPES
from benchmarks.turns import BOTH, Training, TwoHosts, run_in_own_network
from gptmesh.cluster import engine

ONE, STAGES, DATA, INTERLEAVED = "one process", "two stages", "data parallelism", "interleaved"
_TOLERANCE = 1e-4  # Between two jobs' losses at the same step.


class Turn(NamedTuple):
    job: str
    is_limited: bool = False

    def __str__(self) -> str:
        return self.job + ", limited link" * self.is_limited


class Step(NamedTuple):
    seconds: float
    sent: float  # The first host's bytes.


Round = Mapping[Turn, Step]

_MAIN_TURNS = [Turn(ONE), Turn(STAGES), Turn(DATA), Turn(STAGES, True), Turn(DATA, True)]
_SLOWDOWN = Turn(DATA), Turn(DATA, True)
# Each pair is reported as how many times as fast the first is.
_MAIN_PAIRS = [
    (Turn(STAGES), Turn(ONE)),
    (Turn(DATA), Turn(ONE)),
    _SLOWDOWN,
    (Turn(STAGES, True), Turn(DATA, True)),
]


def take_step(hosts: TwoHosts, training: Training, rate: float | None = None) -> Step:
    with hosts.limited_to(rate) if rate else contextlib.nullcontext():
        before = hosts.sent_so_far()
        return Step(training.step_seconds(), hosts.sent_so_far() - before)


def rate_for(slowdown: float, hosts: TwoHosts, training: Training) -> float:
    """The link's bytes a second at which a step takes `slowdown` times as long."""
    unlimited = take_step(hosts, training)
    traffic_seconds = (slowdown - 1) * unlimited.seconds
    # That falls short by whatever traffic overlaps the arithmetic, or was in the unlimited step.
    trial = take_step(hosts, training, unlimited.sent / traffic_seconds)
    return unlimited.sent / (traffic_seconds + max(0, slowdown * unlimited.seconds - trial.seconds))


def speedups(rounds: Sequence[Round], pair: tuple[Turn, Turn]) -> list[float]:
    return [x[pair[1]].seconds / x[pair[0]].seconds for x in rounds]


def report(rounds: Sequence[Round], plan: Round, pairs: Sequence[tuple[Turn, Turn]]) -> None:
    def show(name: str, values: Sequence[float], planned: float) -> None:
        spread = f"{min(values):.3g} to {max(values):.3g}"
        print(f"{name}: {statistics.median(values):.3g} ({spread}), planned {planned:.3g}")

    for turn in rounds[0]:
        show(f"Seconds, {turn}", [x[turn].seconds for x in rounds], plan[turn].seconds)
        if plan[turn].sent and not turn.is_limited:
            megabytes = [x[turn].sent / 1e6 for x in rounds]
            show(f"MB that the first host sends, {turn}", megabytes, plan[turn].sent / 1e6)
    for pair in pairs:
        [planned] = speedups([plan], pair)
        show(f"Speed of ({pair[0]}) over ({pair[1]})", speedups(rounds, pair), planned)


def require_equal_losses(losses: Mapping[str, Sequence[float]]) -> None:
    """Over the steps that both a job and the one process have taken."""
    for job in (job for job in losses if job != ONE):
        gaps = [abs(x - y) for x, y in zip(losses[job], losses[ONE], strict=False)]
        print(f"Largest difference from one process in {len(gaps)} losses, {job}: {max(gaps):.1e}")
        if not all(gap <= _TOLERANCE for gap in gaps):
            sys.exit(f"The losses differ. One process: {losses[ONE]}; {job}: {losses[job]}.")


def compare(stack: contextlib.ExitStack, args: argparse.Namespace) -> None:
    os.environ[engine.VARIABLE] = engine.XLA
    batch = args.microbatches * args.rows
    shape = dataclasses.replace(SHAPES[args.shape], n_ctx=args.length, batch=batch)
    shared = ["recompute_grad=true", f"tokens_per_mb_per_replica={args.rows * args.length}"]
    hosts = TwoHosts(stack, shape, [*shared, *args.overrides])
    stages = {"mesh_shape": "all:2", "layout": "layers:all"}
    keys: dict[str, dict[str, Any]] = {
        ONE: {"mesh_shape": "all:1"},
        STAGES: stages,
        DATA: {"mesh_shape": "all:2", "layout": "batch:all"},
        INTERLEAVED: stages | {"pipeline_interleave": args.interleave},
    }

    def train(job: str) -> Training:
        # A line of the log needs the weights' norms, which would lengthen only some steps.
        return hosts.train([0] if job == ONE else BOTH, log_every=10**6, **keys[job])

    print(flags := args.plan_flags or hosts.doctors_flags())
    jobs = {job: train(job) for job in (ONE, STAGES, DATA)}
    rate = rate_for(args.slowdown, hosts, jobs[DATA])
    print(f"MB/s of the limited link: {rate / 1e6:.3g}")

    def planned(turn: Turn) -> Step:
        own = flags + " --devices 1 --nodes 1" * (turn.job == ONE)
        plan = hosts.plan(own, rate if turn.is_limited else None, **keys[turn.job])
        return Step(plan["step_seconds"], plan["bytes_sent"])

    def measure(turns: Sequence[Turn], pairs: Sequence[tuple[Turn, Turn]]) -> list[Round]:
        plan = {turn: planned(turn) for turn in turns}
        rounds: list[Round] = [
            {x: take_step(hosts, jobs[x.job], rate if x.is_limited else None) for x in turns}
            for _ in range(args.rounds)
        ]
        report(rounds, plan, pairs)
        return rounds

    if statistics.median(speedups(measure(_MAIN_TURNS, _MAIN_PAIRS), _SLOWDOWN)) < 2:
        print("The link did not halve data parallelism's speed. Raise --slowdown.")
    if args.interleave > 1:
        jobs[ONE].end()
        jobs[DATA].end()
        jobs[INTERLEAVED] = train(INTERLEAVED)
        pair = Turn(INTERLEAVED), Turn(STAGES)
        measure(pair, [pair])
    require_equal_losses({job: training.losses for job, training in jobs.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="gpt2", choices=SHAPES)
    parser.add_argument("--length", type=int, default=128, help="of a row, in tokens")
    parser.add_argument("--rows", type=int, default=1, help="in a microbatch")
    parser.add_argument("--microbatches", type=int, default=16, help="in the batch")
    parser.add_argument("--interleave", type=int, default=2, help="1 leaves that job out")
    parser.add_argument("--slowdown", type=float, default=2.05, help="that the link is set for")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plan-flags", help="those that `doctor` printed in an earlier run")
    run_in_own_network(parser, compare)


if __name__ == "__main__":
    main()
