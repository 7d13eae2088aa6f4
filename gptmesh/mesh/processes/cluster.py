"""The processes that run one job, as `TF_CONFIG` or Slurm describes them."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping

from gptmesh.errors import InputError

_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclasses.dataclass(frozen=True)
class Cluster:
    """Each process's `host:port`, and which of them this one is. The first is the chief."""

    addresses: tuple[str, ...] = ("localhost:0",)
    index: int = 0
    is_evaluator: bool = False  # It stands outside the job that trains.

    @property
    def size(self) -> int:
        return len(self.addresses)

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    @property
    def hosts(self) -> list[str]:
        return [address.rpartition(":")[0] for address in self.addresses]

    @property
    def size_on_this_host(self) -> int:
        return self.hosts.count(self.hosts[self.index])

    def to_tf_config(self) -> str:
        task = {"type": "worker", "index": self.index}
        return json.dumps({"cluster": {"worker": self.addresses}, "task": task})


ALONE = Cluster()


def find_cluster(environment: Mapping[str, str] = os.environ) -> Cluster:
    """`TF_CONFIG` comes first, so that `gptmesh launch` works inside a Slurm job."""
    if environment.get("TF_CONFIG", "").strip() not in ("", "{}"):
        return _from_tf_config(environment["TF_CONFIG"])
    # Only `srun` sets this. A batch script is one process, however many its job may start.
    if environment.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return _from_slurm(environment)
    return ALONE


def _from_tf_config(text: str) -> Cluster:
    try:
        described = json.loads(text)
        jobs = {job: list(addresses) for job, addresses in described["cluster"].items()}
        job, index = str(described["task"]["type"]), int(described["task"].get("index", 0))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"TF_CONFIG: cannot be read. Write it as {_EXAMPLE}.") from None
    if job == "evaluator":
        return Cluster(is_evaluator=True)
    if unknown := jobs.keys() - {"chief", "worker", "evaluator"}:
        raise InputError(f'TF_CONFIG: has "{min(unknown)}" tasks. Use only "chief" and "worker".')
    if not 0 <= index < len(jobs.get(job, ())):
        raise InputError(f'TF_CONFIG: its "cluster" has no {job} {index}. Correct its "task".')
    chiefs = jobs.get("chief", [])
    addresses = (*chiefs, *jobs.get("worker", ()))
    for address in addresses:
        match = re.fullmatch(r"[^\s/]+:(\d{1,5})", str(address))
        if not match or not 0 < int(match[1]) < 2**16 or addresses.count(address) > 1:
            raise InputError(
                f"TF_CONFIG: lists {json.dumps(address)}. Give each process its own host:port."
            )
    return Cluster(addresses, index + (len(chiefs) if job == "worker" else 0))


def _from_slurm(environment: Mapping[str, str]) -> Cluster:
    import gptmesh.runtime  # noqa: F401  (It must be the first to import TensorFlow.)

    # isort: split
    from tensorflow.python.distribute.cluster_resolver import slurm_cluster_resolver as slurm

    try:
        hosts = slurm.expand_hostlist(environment["SLURM_STEP_NODELIST"])
        counts = slurm.expand_tasks_per_node(environment["SLURM_STEP_TASKS_PER_NODE"])
        # Jobs that share a machine get different ports, below those that Linux hands out.
        by_job = 20000 + int(environment["SLURM_JOB_ID"]) % 190 * 64
        port = int(environment.get("GPTMESH_PORT", by_job))
        addresses = tuple(
            f"{host}:{port + task}"
            for host, count in zip(hosts, counts, strict=True)
            for task in range(count)
        )
        # Not SLURM_PROCID: a machine's processes are neighbours, however Slurm dealt them out.
        host, task = hosts[int(environment["SLURM_NODEID"])], int(environment["SLURM_LOCALID"])
        return Cluster(addresses, addresses.index(f"{host}:{port + task}"))
    except (KeyError, ValueError, IndexError) as error:
        raise InputError(
            f"Slurm's variables cannot be read ({error}). Start with srun, or set TF_CONFIG."
        ) from None
