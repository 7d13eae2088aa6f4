import json

import pytest

from gptmesh import storage


@pytest.fixture
def make_run(tmp_path):
    """Writes a run folder. `train`, `validation` and `evaluator` map steps to losses."""

    def make(name="run", train=(), validation=(), evaluator=(), samples=(), **config):
        folder = name if storage.is_remote(name) else str(tmp_path / name)

        def losses(split, by_step):
            return [{"step": s, "split": split, "loss": x} for s, x in dict(by_step).items()]

        storage.make_dirs(storage.join(folder, "evaluator"))
        storage.write_json(storage.join(folder, "config.json"), {"format_version": 1, **config})
        for file, lines in {
            "metrics.jsonl": losses("train", train) + losses("eval", validation),
            "evaluator/metrics.jsonl": losses("eval", evaluator),
            "samples.jsonl": [{"step": s, "prompt": p, "text": t} for s, p, t in samples],
        }.items():
            if lines:
                content = "".join(json.dumps(line) + "\n" for line in lines)
                storage.write_bytes(storage.join(folder, file), content.encode())
        return folder

    return make
