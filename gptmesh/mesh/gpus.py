"""The GPUs that this process may use."""

import os
import re
from collections.abc import Sequence

from gptmesh.errors import InputError

VISIBLE = "CUDA_VISIBLE_DEVICES"
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")


def count_gpus() -> int:
    """Loads TensorFlow only on a machine that has a GPU driver."""
    if os.environ.get(VISIBLE) in ("", "-1") or not any(map(os.path.exists, _DRIVER_FILES)):
        return 0
    from gptmesh.runtime import quietly, tf

    with quietly():
        return len(tf.config.list_physical_devices("GPU"))


def visible_gpus() -> list[str]:
    """Their names for CUDA. Asking fixes them for this process."""
    listed, count = os.environ.get(VISIBLE), count_gpus()
    return listed.split(",")[:count] if listed else [str(number) for number in range(count)]


def choose_gpus(ids: Sequence[str]) -> None:
    """Hides all but these, which count among the visible ones. Call it before any GPU is used."""
    if not ids:
        return
    numbers = [] if list(ids) == ["none"] else [_number(text) for text in ids]
    listed = os.environ.get(VISIBLE)
    names = dict(enumerate(listed.split(","))) if listed is not None else {}
    chosen = [str(n) if listed is None else names.get(n, "-1") for n in numbers]
    os.environ[VISIBLE] = ",".join(chosen) or "-1"
    if len(set(numbers)) < len(numbers) or count_gpus() < len(numbers):
        raise InputError(
            f"--gpu_ids: TensorFlow does not see {len(numbers)} different GPUs as {' '.join(ids)}. "
            "Check nvidia-smi and the installation of tensorflow[and-cuda], or drop the flag."
        )


def _number(text: str) -> int:
    if not (match := re.fullmatch(r"/?(?:device:)?(?:GPU:)?(\d{1,4})", text, re.IGNORECASE)):
        raise InputError(f'--gpu_ids: "{text}" is not a GPU. Write 0, device:GPU:0 or none.')
    return int(match[1])
