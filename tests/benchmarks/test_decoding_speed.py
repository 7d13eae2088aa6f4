import numpy as np
import pytest

from benchmarks import decoding


@pytest.mark.parametrize(("batch", "checked"), [(1, 64), (16, 4)])
def test_neither_the_prompt_nor_compilation_counts(batch, checked):
    now, compiled = [0.0], set()

    def generate(prompts, count):
        now[0] += (0 if count in compiled else 30) + 0.5 + 0.01 * (count - 1)
        compiled.add(count)
        return np.zeros((len(prompts), count), int)

    figures = decoding.measure(generate, np.zeros((batch, 32), int), now=lambda: now[0])
    assert figures["tokens_per_second"] == pytest.approx(100 * batch)
    assert np.shape(figures["tokens"]) == (batch, checked)


def test_no_prompt_is_read_twice_and_the_first_is_warm_up():
    now, read = [0.0], []

    def generate(prompts, count):
        now[0] += 2 if read else 30
        read.append(prompts[0, 0])

    figures = decoding.measure_reading(generate, np.arange(80).reshape(8, 10), lambda: now[0])
    assert read == [0, 10, 20, 30] and figures["tokens_per_second"] == 5


def test_a_decoder_that_stops_early_is_refused():
    with pytest.raises(ValueError, match="decoded"):
        decoding.measure(lambda prompts, count: np.zeros((1, 9), int), np.zeros((1, 32), int))
