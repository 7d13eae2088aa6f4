"""How long a save holds training up: `python -m benchmarks.saving [SHAPE]`."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import gptmesh
from benchmarks.contender import SHAPES
from benchmarks.ours import workload


class _Timer(gptmesh.Hook):
    """Saves after step 2, so that step 2 is an ordinary one and step 3 runs beside the writer."""

    def __init__(self) -> None:
        self.ends: list[float] = []
        self.paused = 0.0

    def after_step(self, state: Any) -> None:
        self.ends.append(time.perf_counter())
        self.paused = state.seconds_paused
        if state.step == 2:
            state.request_save()
        if state.step == 3:
            state.request_stop("measured")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="gpt2", choices=SHAPES)
    shape, timer = SHAPES[parser.parse_args().shape], _Timer()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        workload(shape, folder)
        gptmesh.train(folder / "config.json", hooks=[timer], model_path=folder / "run")
    first, second, third = timer.ends
    print(
        f"A step takes {second - first:.2f} s. A save holds training up for {timer.paused:.2f} s;"
    )
    print(f"with that and the writer beside it, the next step takes {third - second:.2f} s.")


if __name__ == "__main__":
    main()
