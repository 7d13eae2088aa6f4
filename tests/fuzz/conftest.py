import signal

import pytest

from gptmesh import storage
from gptmesh.errors import InputError

HANG_SECONDS = 20  # Of processor time, for one input that should take milliseconds.


@pytest.fixture(params=[200, pytest.param(10_000, marks=pytest.mark.release)])
def fuzz(request, tmp_path, monkeypatch):
    """Gives each input to `read`. It must refuse it with our error, or pass `check`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(storage, "sync", lambda file: None)

    def run(inputs, read, check):
        n_accepted = 0
        for _, given in zip(range(request.param), inputs, strict=False):
            signal.setitimer(signal.ITIMER_VIRTUAL, HANG_SECONDS)
            try:
                try:
                    result = read(given)
                except InputError:
                    continue
                check(given, result)
                n_accepted += 1
            except Exception as error:
                raise AssertionError(f"{error!r} for the input {given!r}") from error
        return n_accepted / request.param

    def hang(*_):
        raise RuntimeError("it hangs")

    earlier = signal.signal(signal.SIGVTALRM, hang)
    yield run
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, earlier)
