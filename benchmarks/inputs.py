"""One shape's initial weights and batches on disk, so that a peer need not import gptmesh."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

Batch = tuple[np.ndarray, np.ndarray]

# Enough that no peer memorizes them, which would slow it down with denormal gradients.
STORED_BATCHES = 128


def write(folder: Path, weights: Mapping[str, np.ndarray], batches: Sequence[Batch]) -> None:
    np.savez(folder / "weights.npz", **weights)  # type: ignore[arg-type]
    tokens, labels = zip(*batches, strict=True)
    np.savez(folder / "batches.npz", tokens=np.stack(tokens), labels=np.stack(labels))


def are_written(folder: Path) -> bool:
    return (folder / "batches.npz").exists()  # It comes last.


def batches(folder: Path) -> Iterator[Batch]:
    """Tokens and labels, each int32 [batch, sequence], without end."""
    with np.load(folder / "batches.npz") as stored:
        tokens, labels = stored["tokens"].astype(np.int32), stored["labels"].astype(np.int32)
    return itertools.cycle(zip(tokens, labels, strict=True))


def adapter_inputs(folder: Path) -> dict[str, np.ndarray]:
    """Each initial `lora_a`, as [inputs, rank]: all the weights that a fine-tuning peer needs."""
    with np.load(folder / "weights.npz") as stored:
        return {name: array.reshape(-1, array.shape[-1]) for name, array in stored.items()}


def peer_weights(folder: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Weights as a peer holds them: kernels are [inputs, outputs], and q, k and v are one `qkv`.

    They are read one at a time, so that loading leaves a peer's peak memory as it was.
    """
    with np.load(folder / "weights.npz") as stored:
        for name in stored.files:
            if "/attn/q/" in name:
                parts = [stored[name.replace("/q/", f"/{part}/")] for part in "qkv"]
                flat = [part.reshape(*part.shape[:-2], -1) for part in parts]
                yield name.replace("/q/", "/qkv/"), np.concatenate(flat, axis=-1)
            elif name.endswith("/attn/o/kernel"):
                kernel = stored[name]
                yield name, kernel.reshape(-1, kernel.shape[-1])
            elif "/attn/k/" not in name and "/attn/v/" not in name:
                yield name, stored[name]
