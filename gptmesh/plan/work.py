"""What a device does in some part of a step, and how large its slices are."""

import dataclasses
import math
from collections.abc import Iterable

from gptmesh.config import DIMENSIONS, Config
from gptmesh.model.cost import count_microbatches
from gptmesh.model.weights import NamedShape

FLOAT = 4


@dataclasses.dataclass(frozen=True)
class Work:
    flops: float = 0  # In matrix products.
    streamed: float = 0  # Bytes read and written outside them.
    sent: float = 0  # Bytes.
    hops: float = 0  # Messages that it waits for, one after another.

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.flops + other.flops,
            self.streamed + other.streamed,
            self.sent + other.sent,
            self.hops + other.hops,
        )

    def __mul__(self, times: float) -> "Work":
        return Work(self.flops * times, self.streamed * times, self.sent * times, self.hops * times)


def total(works: Iterable[Work]) -> Work:
    return sum(works, Work())


def all_gather(elements: float, devices: int) -> Work:
    """Of a tensor with that many in all, around a ring. Everything travels as float32."""
    return Work(sent=FLOAT * elements * (devices - 1) / devices, hops=devices - 1)


def all_reduce(elements: float, devices: int) -> Work:
    return all_gather(elements, devices) * 2


class Slices:
    """The sizes on one device, for one microbatch."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.devices, axes = config.n_devices, config.mesh_axes
        self._shards = dict.fromkeys(DIMENSIONS, 1)
        self._shards |= {name: axes[axis] for name, axis in config.layout_rules.items()}
        self.microbatches = count_microbatches(config)
        self.rows = config.train_batch_size // self.shards("batch") // self.microbatches
        self.tokens = self.rows * self.size("sequence", config.n_ctx)
        self.embd = self.size("embd", config.n_embd)
        assert config.n_vocab is not None
        self.vocab = self.size("vocab", config.n_vocab)
        self.itemsize = FLOAT if config.precision == "float32" else 2
        # The bytes of the residual stream, and of a branch's input or output.
        self.stream = self.tokens * self.embd * FLOAT
        self.branch = self.tokens * self.embd * self.itemsize

    def shards(self, *names: str) -> int:
        return math.prod(self._shards.get(name, 1) for name in names)

    def size(self, name: str, whole: int) -> int:
        return -(-whole // self.shards(name))

    def elements(self, dims: NamedShape) -> int:
        return math.prod(self.size(name, whole) for name, whole in dims)

    def pieces(self, dims: NamedShape) -> int:
        """Into how many slices the layout cuts these dimensions."""
        return self.shards(*(name for name, _ in dims))
