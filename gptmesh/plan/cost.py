"""The units of cost: what one device keeps, computes and sends."""

import dataclasses
import math
from typing import Literal, NamedTuple

from gptmesh.config import Config
from gptmesh.mesh.schedule import Schedule
from gptmesh.mesh.tiling import Tiling, count_microbatches, has_plain_attention
from gptmesh.model.layers.base import NamedShape
from gptmesh.objectives import objective_of
from gptmesh.plan.hardware import Hardware

FLOAT = 4
# The computation that traffic may overlap. The last microbatch's backward pass counts apart.
Phase = Literal["forward", "backward", "last backward"]


class Transfer(NamedTuple):
    """One device's part in a collective."""

    sent: float  # Bytes.
    hops: float = 0  # Messages that it waits for, one after another.
    axes: frozenset[str] = frozenset()  # Of the mesh. With none, it is a copy to or from the host.
    all_to_all: bool = False  # Straight to each of the others, not around a ring.
    overlaps: Phase | None = None


@dataclasses.dataclass(frozen=True)
class Work:
    flops: float = 0  # In matmuls.
    streamed: float = 0  # Bytes read and written outside them.
    transfers: tuple[Transfer, ...] = ()

    @property
    def sent(self) -> float:
        return sum(transfer.sent for transfer in self.transfers)

    def during(self, phase: Phase) -> "Work":
        """This traffic, sent while the device computes."""
        return Work(transfers=tuple(one._replace(overlaps=phase) for one in self.transfers))

    def __add__(self, other: "Work") -> "Work":
        transfers = self.transfers + other.transfers
        return Work(self.flops + other.flops, self.streamed + other.streamed, transfers)

    def __mul__(self, times: float) -> "Work":
        transfers = (t._replace(sent=t.sent * times, hops=t.hops * times) for t in self.transfers)
        return Work(self.flops * times, self.streamed * times, tuple(transfers))


def names(dims: NamedShape) -> list[str]:
    return [name for name, _ in dims]


@dataclasses.dataclass(frozen=True)
class Cost:
    """Of one microbatch on one device."""

    kept: float = 0  # Bytes, from the forward pass to the backward one.
    scratch: float = 0  # Bytes, while its own backward pass runs.
    forward: Work = dataclasses.field(default_factory=Work)
    backward: Work = dataclasses.field(default_factory=Work)

    @property
    def work(self) -> Work:
        return self.forward + self.backward

    def __add__(self, other: "Cost") -> "Cost":
        """One after the other."""
        kept, scratch = self.kept + other.kept, max(self.scratch, other.scratch)
        return Cost(kept, scratch, self.forward + other.forward, self.backward + other.backward)


def packs_examples(config: Config) -> bool:
    """Whether rows will hold several documents that are kept apart, as far as the keys tell."""
    shape = objective_of(config).data_shape or config.preferred_shape
    return config.mask_documents or shape not in (None, "text")


def schedule_of(config: Config) -> Schedule | None:
    """None unless the layout is a pipeline."""
    if (stages := config.shards("layers")) == 1:
        return None
    return Schedule(stages, config.pipeline_interleave, count_microbatches(config))


def tiling_for(config: Config, hardware: Hardware) -> Tiling:
    if hardware.is_cpu:
        return Tiling()
    is_plain = has_plain_attention(config) and not packs_examples(config)
    widest = max(config.head_width, config.global_head_width)
    # Wider heads need a GPU at hand to ask.
    return Tiling(hardware.memory, hardware.is_gpu and is_plain and widest <= 128)


class Slices:
    """The sizes on one device, for one microbatch."""

    def __init__(self, config: Config, hardware: Hardware) -> None:
        self.config, self.hardware, self._rules = config, hardware, config.layout_rules
        self._shards = {name: config.mesh_axes[axis] for name, axis in self._rules.items()}
        self.tiling, self.n_ctx = tiling_for(config, hardware), config.n_ctx
        self.microbatches, self.schedule = count_microbatches(config), schedule_of(config)
        self.accumulates = self.microbatches > 1 or self.schedule is not None
        self.rows = config.train_batch_size // self.shards("batch") // self.microbatches
        self.tokens = self.rows * self.size("sequence", config.n_ctx)
        self.embd = self.size("embd", config.n_embd)
        assert config.n_vocab is not None
        self.vocab = self.size("vocab", config.n_vocab)
        self.itemsize = FLOAT if config.activation_dtype == "float32" else 2
        # The bytes of the residual stream, and of a branch's input or output.
        self.stream = self.tokens * self.embd * FLOAT
        self.branch = self.tokens * self.embd * self.itemsize

    def shards(self, *split: str) -> int:
        return math.prod(self._shards.get(name, 1) for name in split)

    def size(self, name: str, whole: int) -> int:
        return -(-whole // self.shards(name))

    def elements(self, dims: NamedShape) -> int:
        return math.prod(self.size(name, whole) for name, whole in dims)

    def share_held(self, dims: NamedShape) -> float:
        """In shared memory a slice is stored once, and each of its holders counts a share."""
        shared = self.hardware.shared_cores and not self.hardware.on_xla
        return self.shards(*names(dims)) / self.config.n_devices if shared else 1

    def all_reduce(self, n_bytes: float, *split: str, itemsize: float = FLOAT) -> Work:
        """Sums of 16-bit numbers are made in float32, and then gathered in 16 bits."""
        scatter = self.all_gather(n_bytes, *split, all_to_all=itemsize < FLOAT)
        return scatter + self.all_gather(n_bytes, *split)

    def sum_activations(self, elements: float, *split: str) -> Work:
        return self.all_reduce(elements * self.itemsize, *split, itemsize=self.itemsize)

    def all_gather(self, n_bytes: float, *split: str, all_to_all: bool = False) -> Work:
        """Of a tensor of that size in all, among the devices that split these dimensions."""
        n = self.shards(*split)
        if n == 1:
            return Work()
        axes = frozenset(self._rules[name] for name in split if name in self._rules)
        return Work(transfers=(Transfer(n_bytes * (n - 1) / n, n - 1, axes, all_to_all),))

    def to_next_stage(self, n_bytes: float) -> Work:
        """One step around a ring."""
        return Work(transfers=(Transfer(n_bytes, 1, frozenset([self._rules["layers"]])),))
