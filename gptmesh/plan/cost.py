"""The units of cost: what one device keeps, computes and sends."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

from gptmesh.config import DIMENSIONS, Config
from gptmesh.mesh.tiling import Tiling, count_microbatches
from gptmesh.model.layers.base import NamedShape

FLOAT = 4


class Transfer(NamedTuple):
    """One device's part in a collective."""

    sent: float  # Bytes.
    hops: float = 0  # Messages that it waits for, one after another.
    axes: frozenset[str] = frozenset()  # Of the mesh. With none, it is a copy to or from the host.
    all_to_all: bool = False  # Straight to each of the others, not around a ring.


@dataclasses.dataclass(frozen=True)
class Work:
    flops: float = 0  # In matrix products.
    streamed: float = 0  # Bytes read and written outside them.
    transfers: tuple[Transfer, ...] = ()

    @property
    def sent(self) -> float:
        return sum(transfer.sent for transfer in self.transfers)

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.flops + other.flops,
            self.streamed + other.streamed,
            self.transfers + other.transfers,
        )

    def __mul__(self, times: float) -> "Work":
        transfers = (t._replace(sent=t.sent * times, hops=t.hops * times) for t in self.transfers)
        return Work(self.flops * times, self.streamed * times, tuple(transfers))


def total(works: Iterable[Work]) -> Work:
    return sum(works, Work())


def names(dims: NamedShape) -> list[str]:
    return [name for name, _ in dims]


@dataclasses.dataclass(frozen=True)
class Cost:
    """Of one microbatch on one device."""

    kept: float = 0  # Bytes, from the forward pass to the backward one.
    scratch: float = 0  # Bytes, while its own backward pass runs.
    forward: Work = dataclasses.field(default_factory=Work)
    backward: Work = dataclasses.field(default_factory=Work)

    def __add__(self, other: "Cost") -> "Cost":
        """One after the other."""
        return Cost(
            self.kept + other.kept,
            max(self.scratch, other.scratch),
            self.forward + other.forward,
            self.backward + other.backward,
        )


class Slices:
    """The sizes on one device, for one microbatch."""

    def __init__(self, config: Config, widens_sums: bool = False, gpu_memory: int = 0) -> None:
        """With `widens_sums`, 16-bit activations are all-reduced as float32, as on a TPU."""
        self.devices, axes = config.n_devices, config.mesh_axes
        self._shards = dict.fromkeys(DIMENSIONS, 1)
        self._shards |= {name: axes[axis] for name, axis in config.layout_rules.items()}
        self._rules, self.tiling = config.layout_rules, Tiling(gpu_memory)
        self._on_gpus = gpu_memory > 0
        self.n_ctx, self.n_embd = config.n_ctx, config.n_embd
        self.microbatches = count_microbatches(config)
        self.rows = config.train_batch_size // self.shards("batch") // self.microbatches
        self.tokens = self.rows * self.size("sequence", config.n_ctx)
        self.embd = self.size("embd", config.n_embd)
        assert config.n_vocab is not None
        self.vocab = self.size("vocab", config.n_vocab)
        self.itemsize = FLOAT if config.precision == "float32" else 2
        self._sum_itemsize = FLOAT if widens_sums else self.itemsize
        # The bytes of the residual stream, and of a branch's input or output.
        self.stream = self.tokens * self.embd * FLOAT
        self.branch = self.tokens * self.embd * self.itemsize

    def shards(self, *split: str) -> int:
        return math.prod(self._shards.get(name, 1) for name in split)

    def size(self, name: str, whole: int) -> int:
        return -(-whole // self.shards(name))

    def elements(self, dims: NamedShape) -> int:
        return math.prod(self.size(name, whole) for name, whole in dims)

    def pieces(self, dims: NamedShape) -> int:
        """Into how many slices the layout cuts these dimensions."""
        return self.shards(*names(dims))

    def all_gather(self, n_bytes: float, *split: str) -> Work:
        """Of a tensor of that size in all, among the devices that split these dimensions."""
        return self._collective(n_bytes, split, all_to_all=False)

    def all_reduce(self, n_bytes: float, *split: str, itemsize: float = FLOAT) -> Work:
        """Sums of 16-bit numbers are made in float32, and then gathered in 16 bits."""
        scatter = self.reduce_scatter(
            n_bytes, *split, itemsize=itemsize, all_to_all=itemsize < FLOAT
        )
        return scatter + self.all_gather(n_bytes, *split)

    def sum_activations(self, elements: float, *split: str) -> Work:
        return self.all_reduce(elements * self._sum_itemsize, *split, itemsize=self._sum_itemsize)

    def reduce_scatter(
        self, n_bytes: float, *split: str, itemsize: float, all_to_all: bool
    ) -> Work:
        if self._on_gpus:  # NCCL's goes around a ring, in float32.
            n_bytes, all_to_all = n_bytes * FLOAT / itemsize, False
        return self._collective(n_bytes, split, all_to_all)

    def _collective(self, n_bytes: float, split: tuple[str, ...], all_to_all: bool) -> Work:
        n = self.shards(*split)
        if n == 1:
            return Work()
        axes = frozenset(self._rules[name] for name in split if name in self._rules)
        return Work(transfers=(Transfer(n_bytes * (n - 1) / n, n - 1, axes, all_to_all),))
