import pytest

from benchmarks.contender import Clock


def clock_after(durations, **settings):
    """A clock that has seen steps of these durations, for as long as it asked for more."""
    now = [100.0]
    clock = Clock(now=lambda: now[0], **settings)
    for duration in durations:
        now[0] += duration
        if not clock.step(1.5):
            return clock
    raise AssertionError("the clock never stopped the loop")


def test_warm_up_is_dropped_and_the_rest_is_timed_for_the_budget():
    clock = clock_after([40, 0.5, 0.5] + [0.25] * 100)
    assert clock.timed_steps == 12
    assert clock.seconds_per_step == pytest.approx(0.25)


def test_a_step_longer_than_the_budget_is_timed_three_times():
    clock = clock_after([60, 10, 20, 30, 40])
    assert (clock.timed_steps, clock.seconds_per_step) == (3, 20)


def test_a_loop_that_is_broken_off_is_given_the_step_under_way():
    clock = Clock(now=iter([60, 80, 90]).__next__)
    assert clock.step() and clock.step()
    assert clock.least_seconds_per_step == 15


def test_with_no_budget_the_first_step_is_the_last():
    assert clock_after([5, 5], budget_seconds=None).losses == [1.5]
