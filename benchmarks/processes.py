"""Two hosts with a core each, beside one process on one core: `python -m benchmarks.processes`.

The hosts are network namespaces. A shared machine's speed drifts, so in each round these take one
step in turn, and a figure is the median of the rounds' own:

- one process, on the whole batch;
- two that each take half of it and send nothing, which is the best that a job could do;
- a job of two, on an unlimited link;
- that job on a link that is limited so that a step's traffic alone takes half as long as its
  arithmetic, which is taken to be half of the one process's step.

The planner is given the flags that `gptmesh doctor` prints on those hosts, and the link's limit.
"""

import argparse
import contextlib
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks.contender import SHAPES
from benchmarks.turns import BOTH, Training, TwoHosts, run_in_own_network

_WARM_UP_STEPS = 3


class Round(NamedTuple):
    """The seconds of a step, and the bytes that a host sends in one."""

    alone: float
    apart: float
    unlimited: float
    sent: float
    limited: float = 0

    @property
    def traffic_seconds(self) -> float:
        return self.alone / 4

    @property
    def rate(self) -> float:
        return self.sent / self.traffic_seconds

    def figures(self) -> dict[str, float]:
        def hidden(beyond: float) -> float:
            return 100 * (1 - (self.limited - beyond) / self.traffic_seconds)

        return {
            "Seconds, one process": self.alone,
            "Seconds, a job of two": self.unlimited,
            "Seconds, on the limited link": self.limited,
            "MB that a host sends": self.sent / 1e6,
            "MB/s of the limited link": self.rate / 1e6,
            "Times one's speed, two that send nothing": self.alone / self.apart,
            "Times one's speed, a job of two": self.alone / self.unlimited,
            "% of the traffic hidden": hidden(self.unlimited),
            "% hidden, counting what sending costs the cores": hidden(self.apart),
        }


def measure(hosts: TwoHosts, alone: Training, apart: Training, job: Training, steps: int) -> Round:
    before = hosts.sent_so_far()
    one, two_apart, two = (x.step_seconds(steps) for x in (alone, apart, job))
    so_far = Round(one, two_apart, two, (hosts.sent_so_far() - before) / steps)
    with hosts.limited_to(so_far.rate):
        return so_far._replace(limited=job.step_seconds(steps))


def compare(stack: contextlib.ExitStack, args: argparse.Namespace) -> None:
    hosts = TwoHosts(stack, SHAPES[args.shape], args.overrides)

    def warmed_up(members: Sequence[int], **keys: Any) -> Training:
        training = hosts.train(members, **keys)
        training.step_seconds(_WARM_UP_STEPS)
        return training

    print(flags := hosts.doctors_flags())
    half = SHAPES[args.shape].batch // 2
    apart = Training([warmed_up([host], train_batch_size=half).ranks[0] for host in BOTH])
    alone, job = warmed_up([0]), warmed_up(BOTH)
    rounds = [measure(hosts, alone, apart, job, args.steps) for _ in range(args.rounds)]
    for name in rounds[0].figures():
        low, median, high = statistics.quantiles(x.figures()[name] for x in rounds)
        print(f"{name}: {median:.3g} (quartiles {low:.3g} and {high:.3g})")
    medians = Round(*map(statistics.median, zip(*rounds, strict=True)))
    for name, rate, measured in (
        ("unlimited", None, medians.unlimited),
        ("limited", medians.rate, medians.limited),
    ):
        planned = hosts.plan(flags, rate, mesh_shape="all:2", layout="batch:all")["step_seconds"]
        print(f"Planned seconds, {name}: {planned:.3g} ({planned / measured - 1:+.0%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="small", choices=SHAPES)
    parser.add_argument("--steps", type=int, default=1, help="in each turn")
    parser.add_argument("--rounds", type=int, default=30)
    run_in_own_network(parser, compare)


if __name__ == "__main__":
    main()
