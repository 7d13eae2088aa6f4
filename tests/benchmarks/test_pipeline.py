import re
import subprocess
import sys

import pytest

from benchmarks import pipeline
from gptmesh.cluster.machine import cpus_by_core
from tests.processes import PATIENCE, require_private_network


@pytest.mark.parametrize("hidden_seconds", [0, 3])
def test_the_link_is_no_slower_than_halving_the_speed_needs(hidden_seconds, monkeypatch):
    def take_step(hosts, training, rate=1e9):
        return pipeline.Step(10 + max(0, 5e8 / rate - hidden_seconds), 5e8)

    monkeypatch.setattr(pipeline, "take_step", take_step)
    limited = take_step(None, None, pipeline.rate_for(2, None, None))
    assert limited.seconds == pytest.approx(2 * take_step(None, None).seconds)


@pytest.mark.parametrize("loss", [4.0002, float("nan")])
def test_a_job_with_other_losses_is_refused(loss):
    losses = {pipeline.ONE: [5.0, 4.0], pipeline.STAGES: [5.0, 4.00005, 3.0]}
    pipeline.require_equal_losses(losses)
    with pytest.raises(SystemExit, match="data parallelism"):
        pipeline.require_equal_losses(losses | {pipeline.DATA: [5.0, loss]})


@pytest.mark.release
@pytest.mark.usefixtures("xla_engine")
def test_every_figure_is_measured_and_planned():
    require_private_network()
    if len(cpus_by_core()) < 2:
        pytest.skip("each host needs a core")
    command = [sys.executable, "-m", "benchmarks.pipeline", "tiny", "--length=16", "--rounds=1"]
    report = subprocess.check_output(command, text=True, timeout=PATIENCE)
    figures = {x: y for x, *y in re.findall(r"(.+): (\S+) \(.+\), planned (\S+)", report)}
    assert len(figures) == 14 and report.count("Largest difference") == 3, report
    (staged, _), (replicated, planned) = (
        map(float, figures[f"MB that the first host sends, {job}"])
        for job in (pipeline.STAGES, pipeline.DATA)
    )
    assert 0 < staged < replicated == pytest.approx(planned, rel=0.25), report
