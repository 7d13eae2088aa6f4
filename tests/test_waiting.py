"""Slow phases say what they are. No test here depends on how long anything takes."""

import logging
import os
import threading

import pytest

from gptmesh import waiting as waiting_module
from gptmesh.errors import InputError
from gptmesh.waiting import DELAY_VARIABLE, stderr_redirected, waiting
from tests.helpers import run_command, write_run_inputs

PATIENCE = 60


@pytest.fixture
def timers(monkeypatch, caplog):
    """Timers that run out only when a test says so."""
    made = []

    class Timer:
        def __init__(self, seconds, function):
            self.seconds, self._function, self._running = seconds, function, False
            made.append(self)

        def start(self):
            self._running = True

        def cancel(self):
            self._running = False

        def is_alive(self):
            return self._running

        def run_out(self):
            if self._running:
                self._function()

    caplog.set_level(logging.INFO, "gptmesh")
    monkeypatch.delenv(DELAY_VARIABLE)
    monkeypatch.setattr(waiting_module.threading, "Timer", Timer)
    return made


def test_a_phase_is_told_after_two_seconds_and_a_quicker_one_never(timers, caplog):
    with waiting("Quick"):
        pass
    with waiting("Slow"):
        for timer in timers:
            timer.run_out()
    assert [timer.seconds for timer in timers] == [2, 2]
    assert caplog.messages == ["Slow..."]


def test_a_phase_that_fails_or_is_dismissed_says_nothing_later(timers, caplog):
    with pytest.raises(KeyError), waiting("Failing"):
        raise KeyError
    with waiting("Streaming") as dismiss:
        dismiss()
        for timer in timers:
            timer.run_out()
    assert len(timers) == 2 and not caplog.messages


def test_the_line_gets_past_a_redirected_stderr(monkeypatch, caplog, capfd, tmp_path):
    redirected, told = threading.Event(), threading.Event()

    def write(record):
        os.write(2, record.getMessage().encode())
        told.set()

    class Timer(threading.Timer):
        def run(self):
            redirected.wait(PATIENCE)
            super().run()

    caplog.set_level(logging.INFO, "gptmesh")
    monkeypatch.setattr(caplog.handler, "emit", write)
    monkeypatch.setattr(waiting_module.threading, "Timer", Timer)
    monkeypatch.setenv(DELAY_VARIABLE, "0.001")
    hidden = tmp_path / "hidden"
    with hidden.open("wb") as file, waiting("Importing"), stderr_redirected(file.fileno()):
        redirected.set()
        assert told.wait(PATIENCE)
        with waiting_module._stderr_lock:
            os.write(2, b"a banner")
    assert (capfd.readouterr().err, hidden.read_text()) == ("Importing...", "a banner")


@pytest.mark.parametrize("text", ["soon", "-1", "nan"])
def test_a_bad_delay_is_refused(text, monkeypatch):
    monkeypatch.setenv(DELAY_VARIABLE, text)
    with pytest.raises(InputError, match="Give a number of seconds"), waiting("Anything"):
        pass


def test_each_phase_of_a_command_can_be_told(tmp_path, monkeypatch, cli, uncompiled):
    def untold(stderr, *phases):
        lines = [line for line in stderr.splitlines() if line.endswith("...")]
        return [phase for phase in phases if not any(line.startswith(phase) for line in lines)]

    monkeypatch.setenv(DELAY_VARIABLE, "0")
    config, text = write_run_inputs(tmp_path, train_steps=2, eval_steps=0)
    trained = run_command("train", config, "--data", text)
    assert trained.returncode == 0, trained.stderr
    assert not untold(
        trained.stderr,
        *("Importing TensorFlow", "Preparing the text", "Opening and indexing the records"),
        *("Building the training graph", "Initializing the weights"),
    )
    assert trained.stderr.count("Compiling and running the first step") == 1
    shared = ("Verifying", "Building the", "Loading the weights", "Compiling and running")
    assert not untold(cli("eval", config)[2], "Evaluating", *shared)
    assert not untold(cli("predict", config, "--prompt", "a", "--max-tokens", 2)[2], *shared)
