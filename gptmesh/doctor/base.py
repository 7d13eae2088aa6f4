"""What the checks share: their findings, and new graphs on the devices that training would use."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from gptmesh.cluster.collectives import Group, Order
from gptmesh.cluster.gpus import count_gpus
from gptmesh.cluster.job import ONE_PROCESS, Job
from gptmesh.config import Config
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.session import make_mesh, open_session
from gptmesh.runtime import tf

_TIMEOUT_SECONDS = 120  # A link that drops everything would else hang a check.


@dataclasses.dataclass(frozen=True)
class Finding:
    """The same in every process of a job."""

    summary: str  # What holds if there is no problem, or why the check was skipped.
    problems: Sequence[str] = ()
    advice: str = ""  # What to do about the problems.
    skipped: bool = False
    plan_flags: Mapping[str, float] = dataclasses.field(default_factory=dict)


ALONE = Finding("this is one process; start several with `launch` or `srun`", skipped=True)


def of_all_processes(job: Job, problems: Sequence[str]) -> list[str]:
    """Everyone's problems, each once, with the processes that have it unless all do."""
    ranks: dict[str, list[int]] = {}
    for rank, theirs in enumerate(job.gather("the problems", list(problems))):
        for problem in dict.fromkeys(theirs):
            ranks.setdefault(problem, []).append(rank)
    return [
        problem if len(where) == job.size else f"{problem}, in {name_processes(job, where)}"
        for problem, where in ranks.items()
    ]


def name_processes(job: Job, ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - 1} more" if ranks[1:] else ""
    return f"process {ranks[0]} ({job.cluster.hosts[ranks[0]]}){more}"


def cause_of(error: tf.errors.OpError) -> str:
    """In one line. A session wraps the cause in an error that holds a stack trace."""
    original = error.__context__ if isinstance(error.__context__, tf.errors.OpError) else error
    return f"{type(error).__name__}: {' '.join(original.message.split())[:400]}"


def own_devices() -> list[PlacementMesh]:
    """A mesh of one device for each GPU, or else one for the processor."""
    whole = make_mesh(_with_devices(), {}, ONE_PROCESS)
    meshes = [PlacementMesh({"all": 1}, {}, [device]) for device in whole.devices]
    for mesh in meshes:
        mesh.kernels = whole.kernels
    return meshes


@contextlib.contextmanager
def new_session(job: Job = ONE_PROCESS, n_devices: int = 0) -> Iterator[tf.compat.v1.Session]:
    """On a new graph, which is the default one within the block."""
    config = _with_devices(job.server.mesh_size if job.server else n_devices)
    with tf.Graph().as_default() as graph, open_session(graph, config, job) as session:
        yield session


@contextlib.contextmanager
def new_group(job: Job, ranks: Sequence[int]) -> Iterator[tuple[Group, tf.compat.v1.Session]]:
    """Of the first device of each of these processes, on which the block's operations run."""
    device = f"/device:{'GPU' if count_gpus() else 'CPU'}:0"
    with new_session(job) as session, tf.device(device):
        yield Group([(x, device) for x in ranks], job.rank, Order(), _TIMEOUT_SECONDS), session


def _with_devices(count: int = 0) -> Config:
    return Config.from_dict({"mesh_shape": f"all:{count or count_gpus() or 1}"})
