"""What a device keeps, computes, sends and waits for in a step: in a pipeline, the busiest one."""

from typing import NamedTuple

from gptmesh.plan.cost import Cost, Slices, Work


class Passes(NamedTuple):
    """All of a step's forward and backward passes, on one device."""

    activations: float  # Bytes.
    work: Work
    idle: Work  # What the other stages do while this one has no microbatch.


def passes_of(on: Slices, embedding: Cost, blocks: Cost, head: Cost, second_stream: int) -> Passes:
    """The costs are of the whole model. `second_stream` is the bytes of a second model's."""
    schedule, whole = on.schedule, embedding + blocks + head
    if schedule is None:
        return Passes(whole.kept + whole.scratch, whole.work * on.microbatches, Work())
    stages, chunks = schedule.stages, schedule.stages * schedule.interleave
    tick, busy = blocks.work * (1 / chunks), schedule.interleave * on.microbatches
    work = embedding.work * on.microbatches + tick * busy + head.work * schedule.n_rounds
    forward, backward = on.stream + second_stream, on.stream
    for stream in (forward, backward):
        work += on.to_next_stage(stream) * schedule.n_ticks
        # The last stage deals out a round's streams, and takes their gradients back.
        work += on.all_gather(stream * stages, "layers", all_to_all=True) * schedule.n_rounds
    kept = embedding.kept + blocks.kept / chunks * schedule.n_kept + head.kept
    buffers = (stages + 1) * (forward + backward)
    return Passes(kept + buffers + whole.scratch, work, tick * (schedule.n_ticks - busy))
