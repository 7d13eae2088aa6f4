"""A pipeline's schedule, played through with plain numbers."""

import itertools

import pytest

from gptmesh.mesh.schedule import Schedule


def play(schedule):
    """Gives the ticks taken. A stream is known by its microbatch and the chunk that it is for."""
    count, last = schedule.stages, schedule.stages * schedule.interleave - 1
    arrived = {"forward": [None] * count, "backward": [None] * count}
    kept, done, n_ticks = [{} for _ in range(count)], [], 0

    def items(direction, ticks):
        nonlocal n_ticks
        item_of, way = getattr(schedule, f"{direction}_item"), 1 if direction == "forward" else -1
        for tick in range(*ticks):
            sent, n_ticks = [None] * count, n_ticks + 1
            for stage in range(count):
                if (item := item_of(tick, stage)).is_real:
                    work = item.microbatch, item.chunk * count + stage
                    assert work[1] == (0 if way == 1 else last) or arrived[direction][stage] == work
                    assert 0 <= schedule.kept_at(item) < schedule.n_kept
                    yield stage, schedule.kept_at(item), work
                    sent[(stage + way) % count] = work[0], work[1] + way
            arrived[direction] = sent

    for number in range(schedule.n_rounds):
        finished = []
        for stage, place, work in items("forward", schedule.forward_ticks(number)):
            assert kept[stage].setdefault(place, work) == work
            finished += [work[0]] * (work[1] == last)
        assert finished == list(range(schedule.microbatches))[number * count :][:count]
        for stage, place, work in items("backward", schedule.backward_ticks(number)):
            assert kept[stage].pop(place) == work
            assert work[1] < last or work[0] in finished
            done.append(work)
    assert sorted(done) == list(itertools.product(range(schedule.microbatches), range(last + 1)))
    return n_ticks


@pytest.mark.parametrize(("stages", "interleave"), list(itertools.product((2, 3, 5), (1, 2, 3))))
def test_all_work_is_done_once_on_what_has_arrived_and_nothing_kept_is_overwritten(
    stages, interleave
):
    for microbatches in range(1, 5 * stages):
        schedule = Schedule(stages, interleave, microbatches)
        assert play(schedule) == 2 * schedule.n_ticks
        if microbatches % stages == 0 or interleave == 1:
            assert schedule.n_ticks == interleave * microbatches + stages - 1
    assert Schedule(stages, interleave, 1000).n_kept == schedule.n_kept
