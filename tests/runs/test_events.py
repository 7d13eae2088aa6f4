import math
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator as loader

from gptmesh import storage
from gptmesh.runs.journal import EventWriter
from gptmesh.runtime import tf


def load(folder, tag, plugin):
    """A tag's values by step, as TensorBoard reads them."""
    events = loader.EventAccumulator(str(folder)).Reload()
    assert events.SummaryMetadata(tag).plugin_data.plugin_name == plugin
    return [(event.step, tf.make_ndarray(event.tensor_proto)) for event in events.Tensors(tag)]


def log(folder, resumed_step, losses):
    writer = EventWriter(str(folder), resumed_step)
    for step, loss in losses.items():
        writer.scalars(step, {"loss": loss, "lr": 0.5})


def test_scalars_can_be_read_while_the_run_goes_on(tmp_path):
    writer = EventWriter(str(tmp_path / "new"), 0)
    writer.scalars(10, {"loss": 2.5, "grad_norm": None})
    assert load(tmp_path / "new", "loss", "scalars") == [(10, 2.5)]
    assert math.isnan(load(tmp_path / "new", "grad_norm", "scalars")[0][1])


@pytest.mark.parametrize("restart_time", [2_000_000_000, 1_900_000_000])
def test_a_resume_drops_the_lost_steps_whatever_the_clock_says(tmp_path, monkeypatch, restart_time):
    monkeypatch.setattr(time, "time", lambda: 2_000_000_000)
    log(tmp_path, 0, {1: 9, 2: 8, 3: 7, 4: 6, 5: 5})
    (killed,) = tmp_path.iterdir()
    killed.write_bytes(killed.read_bytes()[:-7])
    monkeypatch.setattr(time, "time", lambda: restart_time)
    log(tmp_path, 2, {3: 1})
    assert load(tmp_path, "loss", "scalars") == [(1, 9), (2, 8), (3, 1)]


def test_text_is_shown_as_text(tmp_path):
    from tensorboard.plugins.text.text_plugin import text_array_to_html

    text = "\n# é *a* &amp;\n\n```\n\t</code></pre><img src=x>\n```\n![b](c) <b>d</b>"
    writer = EventWriter(str(tmp_path), 0)
    writer.text(3, "sample", text)
    ((step, stored),) = load(tmp_path, "sample", "text")
    shown = ElementTree.fromstring(text_array_to_html(stored, enable_markdown=True))
    assert [element.tag for element in shown.iter()] == ["pre", "code"]
    assert (step, "".join(shown.itertext())) == (3, text)


def test_a_remote_folder_works_like_a_local_one(tmp_path):
    remote = f"memory://{tmp_path.name}"
    log(remote, 0, {1: 9, 2: 8})
    log(remote, 1, {2: 7})
    storage.copy(remote, str(tmp_path))
    assert load(tmp_path, "loss", "scalars") == [(1, 9), (2, 7)]


def test_a_write_that_fails_is_an_os_error_that_names_the_file(tmp_path):
    import resource

    writer = EventWriter(str(tmp_path), 0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as raised:
            writer.text(1, "sample", "x" * (2 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.filename == str(next(tmp_path.iterdir()))


@pytest.mark.slow
def test_writing_needs_neither_tensorboard_nor_eager_execution(tmp_path):
    script = """
import sys
sys.modules["tensorboard"] = None
from gptmesh.runs.journal import EventWriter
from gptmesh.runtime import tf
writer = EventWriter(sys.argv[1], 0)
writer.scalars(1, {"loss": 2.0})
writer.text(1, "sample", "text")
tf.config.threading.set_inter_op_parallelism_threads(7)  # Refused once eager execution starts.
"""
    subprocess.run([sys.executable, "-c", script, str(tmp_path)], check=True)
    assert load(tmp_path, "loss", "scalars") == [(1, 2.0)]
