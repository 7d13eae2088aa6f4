"""Jobs that take training steps in turn, on two hosts with a core each.

The hosts are network namespaces. Run as a module, this is one process of such a job.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

import gptmesh
from benchmarks.contender import Shape
from benchmarks.hosts import PRIVATE_NETWORK, Hosts, addresses_of
from benchmarks.ours import workload
from gptmesh.cluster.machine import cpus_by_core
from gptmesh.cluster.members import Cluster
from gptmesh.config.loading import parse_overrides

BOTH = (0, 1)

Ranks = list[subprocess.Popen[Any]]


class _TakingTurns(gptmesh.Hook):
    """Writes each step's loss, and waits for a byte before the next step."""

    def after_step(self, state: Any) -> None:
        os.write(1, f"{state.figures['loss']}\n".encode())
        if not os.read(0, 1):
            os._exit(0)


@dataclasses.dataclass
class Training:
    """Processes that wait between steps."""

    ranks: Ranks
    losses: list[float] = dataclasses.field(default_factory=list)

    def step_seconds(self, steps: int = 1) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            for rank in self.ranks:
                assert rank.stdin
                rank.stdin.write(b".")
            self.wait_for_step()
        return (time.perf_counter() - began) / steps

    def wait_for_step(self) -> None:
        lines = [rank.stdout and rank.stdout.readline() for rank in self.ranks]
        if not (lines[0] and all(lines)):
            sys.exit("A process ended early.")
        self.losses.append(float(lines[0]))

    def require_a_core_each(self) -> None:
        """A library could move its threads off the core that the process was started on."""
        for rank in self.ranks:
            cpus: set[int] = set()
            for thread in psutil.Process(rank.pid).threads():
                with contextlib.suppress(ProcessLookupError):
                    cpus |= os.sched_getaffinity(thread.id)
            if cpus not in cpus_by_core():
                sys.exit(f"A process runs on the processors {sorted(cpus)}, not on one core.")

    def end(self) -> None:
        for rank in self.ranks:  # All stop first, so that none reports the death of another.
            psutil.Process(rank.pid).suspend()
        for rank in self.ranks:
            rank.kill()
            rank.wait()


class TwoHosts:
    """They train one shape, with the same `overrides` in every job, until `stack` closes."""

    def __init__(self, stack: contextlib.ExitStack, shape: Shape, overrides: Sequence[str]) -> None:
        self._stack, self._overrides, self._port = stack, overrides, 2222
        self._folder = stack.enter_context(tempfile.TemporaryDirectory())
        self._source, self._hosts = workload(shape, Path(self._folder)).source, Hosts(stack, 2)

    def train(self, members: Sequence[int], **keys: Any) -> Training:
        """Starts a job, and waits for its first step, which includes compiling."""
        keys |= parse_overrides(self._overrides)
        keys |= {"model": self._source, "model_path": tempfile.mkdtemp(dir=self._folder)}
        training = Training(self._start(members, __spec__.name, json.dumps(keys)))
        training.wait_for_step()
        training.require_a_core_each()
        return training

    def doctors_flags(self) -> str:
        report = self._output_of(BOTH, "doctor", "--folder", self._folder)
        [flags] = (line for line in report.splitlines() if line.startswith("--hardware"))
        return flags

    def plan(self, flags: str, rate: float | None = None, **keys: Any) -> dict[str, Any]:
        """The planner's figures for a job, on a link of `rate` bytes a second if that is given."""
        overrides = [*(f"{key}={json.dumps(x)}" for key, x in keys.items()), *self._overrides]
        words = [*flags.split(), *(f"--set={x}" for x in overrides), "--json"]
        words += [f"--network-bandwidth={rate}"] if rate else []
        return dict(json.loads(self._output_of([0], "plan", self._source, *words))["config"])

    @contextlib.contextmanager
    def limited_to(self, rate: float) -> Iterator[None]:
        """Each host then sends at most `rate` bytes a second."""
        # A burst of one millisecond's bytes, or a large segment's: a pause earns no credit.
        burst = max(rate / 1000, 2**17)
        self._traffic_control("add", f"tbf rate {rate:.0f}bps burst {burst:.0f} latency 100ms")
        yield
        self._traffic_control("del")

    @staticmethod
    def sent_so_far() -> int:
        """The first host's bytes."""
        return int(psutil.net_io_counters(pernic=True)["port0"].bytes_recv)

    def _traffic_control(self, action: str, rule: str = "") -> None:
        for host in BOTH:
            command = f"tc qdisc {action} dev eth0 root {rule}".split()
            self._hosts.call(host, subprocess.check_call, command)

    def _output_of(self, members: Sequence[int], *words: str) -> str:
        ranks = self._start(members, "gptmesh", *words)
        outputs = [rank.communicate()[0].decode() for rank in ranks]
        if any(rank.returncode for rank in ranks):
            sys.exit(outputs[0])
        return str(outputs[0])

    def _start(self, members: Sequence[int], *words: str) -> Ranks:
        """Starts a Python module as one job on these hosts, each on a core of its own."""
        addresses, ranks = tuple(f"{addresses_of(host)[0]}:{self._port}" for host in members), []
        self._port += 1  # Earlier jobs may still be listening.
        for index, host in enumerate(members):
            cpus = ",".join(map(str, cpus_by_core()[host]))
            command = ["taskset", "-c", cpus, sys.executable, "-m", *words]
            options: dict[str, Any] = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
            options["env"] = os.environ | {"TF_CONFIG": Cluster(addresses, index).to_tf_config()}
            ranks.append(self._hosts.call(host, subprocess.Popen, command, 0, **options))
            self._stack.callback(ranks[-1].kill)
        return ranks


def run_in_own_network(
    parser: argparse.ArgumentParser,
    compare: Callable[[contextlib.ExitStack, argparse.Namespace], None],
) -> None:
    """Starts this command again in a network of its own, and there calls `compare`."""
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    parser.add_argument("--in-own-network", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if len(cpus_by_core()) < 2:
        sys.exit("This needs two cores, on Linux.")
    if not args.in_own_network:
        again = [sys.executable, "-u", *sys.orig_argv[1:], "--in-own-network"]
        os.execvp(PRIVATE_NETWORK[0], [*PRIVATE_NETWORK, *again])
    with contextlib.ExitStack() as stack:
        compare(stack, args)


if __name__ == "__main__":
    gptmesh.train(hooks=[_TakingTurns()], **json.loads(sys.argv[1]))
