"""The PyTorch peer with its model and loss compiled as one graph."""

from pathlib import Path

import torch

from benchmarks.contender import Clock, Shape
from benchmarks.peers import torch_eager

_compiled_loss = torch.compile(torch_eager.mean_loss, fullgraph=True, dynamic=False)


def train(shape: Shape, folder: Path, clock: Clock, precision: str = "float32") -> None:
    torch_eager.train(shape, folder, clock, precision, _compiled_loss)


def score(shape: Shape, folder: Path, clock: Clock) -> None:
    torch_eager.score(shape, folder, clock, _compiled_loss)
