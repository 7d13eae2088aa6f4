"""What a job sends, counted on the loopback interface of a network that is its own."""

import json
from pathlib import Path

import psutil
import pytest

import gptmesh
from gptmesh.cluster.job import join
from tests.helpers import (
    StopAt,
    assert_all_close,
    assert_same_bits,
    logged,
    on_mesh,
    stored_arrays,
    write_run_inputs,
)
from tests.processes import outcomes, record, require_private_network, run_in_job
from tests.sizes import sized

KEYS = {"n_layer": 2, "n_embd": 192, "n_ctx": 8, "train_batch_size": 24, "train_steps": 4}
KEYS |= {"eval_steps": 0, "epsilon": 1e-6, "lr": 1e-3, "steps_per_checkpoint": 100}
WEIGHT_BYTES = 4 * 2 * 12 * 192**2
NARROW = {"reduce_dtype": "bfloat16"}
CASES = {
    "plain": {},
    "split_slots": {"split_slots": True},
    "bfloat16": NARROW,
}
# The order of collectives around a loop does not depend on the number of ranks.
WITH_THREE_RANKS = {
    "microbatches": {"tokens_per_mb_per_replica": 16, "split_slots": True},
    "split_weights": {"tokens_per_mb_per_replica": 16, "split_weights": True},
}


def cases(size):
    return CASES | (WITH_THREE_RANKS if size == 3 else {})


class Counter(gptmesh.Hook):
    def __init__(self):
        self.totals = []

    def after_step(self, state):
        state.job.gather("counting", None)
        self.totals.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)
        state.job.gather("counted", None)


def train(folder, name, *hooks, **keys):
    config, text = folder / "model.json", folder / "text.txt"
    gptmesh.train(config, text, hooks=hooks, model_path=folder / name, **keys)


def scores(folder, **mesh):
    """Texts of odd lengths, whose 16-bit activations do not divide among the ranks."""
    model = gptmesh.load(folder / "one", precision="bfloat16", **mesh)
    return [model.score([text])["loss"] for text in ("The cat", "sat")]


def each_rank(folder):
    folder, job, sent = Path(folder), join({}), {}
    mesh = on_mesh(f"x:{job.size} batch:x")
    for name, keys in cases(job.size).items():
        train(folder, name, counter := Counter(), **mesh, **keys)
        sent[name] = (counter.totals[-1] - counter.totals[0]) / (len(counter.totals) - 1)
    if job.size == 3:
        keys = mesh | WITH_THREE_RANKS["microbatches"] | NARROW
        train(folder, "unbroken", **keys)
        train(folder, "resumed", StopAt(2), **keys)
        train(folder, "resumed", **keys)
        record(folder, "scores", lambda: scores(folder, **on_mesh("x:3 intermediate_expanded:x")))
    if job.is_chief:
        (folder / "sent.json").write_text(json.dumps(sent))


@pytest.fixture(scope="module", params=sized(slow=[3], release=[4]))
def job(request, tmp_path_factory, uncompiled):
    require_private_network()
    folder = tmp_path_factory.mktemp("traffic")
    write_run_inputs(folder, **KEYS)
    train(folder, "one")
    run_in_job(request.param, each_rank, folder)
    return request.param, folder


def losses(run):
    return [line["loss"] for line in logged(run, "train")]


def test_jobs_send_little_and_give_one_processs_losses(job):
    size, folder = job
    sent = json.loads((folder / "sent.json").read_text())
    assert sent["plain"] == pytest.approx(2 * (size - 1) * WEIGHT_BYTES, rel=0.1)
    assert sent["split_slots"] <= 1.1 * sent["plain"]
    assert sent["bfloat16"] <= 0.55 * sent["plain"]
    for name in cases(size).keys() - {"bfloat16"}:
        assert losses(folder / name) == pytest.approx(losses(folder / "one"), abs=1e-4), name
        assert_all_close(*map(stored_arrays, (folder / name, folder / "one")), rtol=0, atol=1e-4)
    assert losses(folder / "bfloat16") == pytest.approx(losses(folder / "one"), abs=0.01)
    if size == 3:
        assert sent["microbatches"] <= 1.1 * sent["plain"]
        assert_same_bits(stored_arrays(folder / "resumed"), stored_arrays(folder / "unbroken"))
        first, *others = outcomes(folder, "scores")
        assert others == [first] * 2 and first == pytest.approx(scores(folder), rel=0.01)
