"""Raw results as JSON, so that a table can be made again, or from several runs."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks.jobs import Job, Result
from gptmesh import storage


def write(path: str, results: Sequence[Result], machine: str) -> None:
    raw = [dataclasses.asdict(result) for result in results]
    storage.write_json(path, {"machine": machine, "results": raw})


def read(paths: Sequence[str]) -> tuple[list[Result], str]:
    """All the results, and the description of the machine, which the files must share."""
    results: list[Result] = []
    machines = []
    for path in paths:
        try:
            stored = json.loads(Path(path).read_text("utf-8"))
            machines.append(stored["machine"])
            results += [
                Result(**raw | {"job": Job.from_dict(raw["job"])}) for raw in stored["results"]
            ]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path}: is not a file that --json wrote ({error})") from None
        if machines[-1] != machines[0]:
            raise ValueError(f"{path}: differs from {paths[0]} in its machine, versions or --avx2")
    return results, machines[0]
