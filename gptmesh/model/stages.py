"""Which blocks each stage of a pipeline holds. Needs no TensorFlow."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from gptmesh.config import Config
from gptmesh.errors import InputError, setting
from gptmesh.mesh.tiling import divisors
from gptmesh.model.decoder import Decoder, decoder_of
from gptmesh.model.repeats import Run


class Stages(NamedTuple):
    """The blocks are cut into equal chunks, which are dealt out to the stages in turn.

    Every stage runs the first stage's program, on its own blocks in the place of that one's.
    """

    n_stages: int
    interleave: int  # How many chunks each holds.
    run: Run  # All the blocks. A chunk is a whole number of its passes.

    @property
    def chunk_passes(self) -> int:
        return self.run.passes // (self.n_stages * self.interleave)

    @property
    def chunk_blocks(self) -> int:
        return self.chunk_passes * self.run.period

    @property
    def first_chunks(self) -> list[range]:
        """The numbers of the first stage's blocks."""
        size = self.chunk_blocks
        starts = range(0, self.run.passes * self.run.period, self.n_stages * size)
        return [range(start, start + size) for start in starts]

    def stage_of(self, block: int) -> int:
        return block // self.chunk_blocks % self.n_stages

    def first_peer(self, block: int) -> int:
        """The first stage's block in whose place this one runs."""
        return block - self.stage_of(block) * self.chunk_blocks


@functools.lru_cache(maxsize=8)
def stages_of(config: Config) -> Stages | None:
    """None unless the layout splits `layers`."""
    if (number := config.shards("layers")) == 1:
        return None
    decoder = decoder_of(config)
    require_stages(config, chunk_counts(decoder))
    period = _shortest_period(decoder)
    return Stages(number, config.pipeline_interleave, Run(0, period, config.n_layer // period))


def require_stages(config: Config, advised: Sequence[int]) -> None:
    """Refuses a pipeline that the model cannot be cut into. `advised` are counts of chunks."""
    number, interleave = config.shards("layers"), config.pipeline_interleave
    decoder, n_chunks = decoder_of(config), number * interleave
    if n_chunks in chunk_counts(decoder):
        return
    asked = f'layout splits "layers" into {number} stages'
    if interleave > 1:
        asked += f', times a "pipeline_interleave" of {interleave}'
    if decoder.obstacle_to_loops:
        why = f"one stream passes between stages, and this model {decoder.obstacle_to_loops}"
    else:
        why = f"its {config.n_layer} layers are not {n_chunks} equal runs of the same kinds"
    advice = 'Leave "layers" out of the layout, and see "split_weights".'
    if advised:
        what = "that product" if interleave > 1 else "the stages"
        advice = f"Make {what} {' or '.join(map(str, advised))}"
        advice += f", as with {setting('pipeline_interleave', 1)}." if number in advised else "."
    raise InputError(f"{config.source}: {asked}, but {why}. {advice}")


def stacks_of(decoder: Decoder, stages: Stages | None) -> dict[str, tuple[str, ...]]:
    """`decoder.stacks`, or in a pipeline those of the first stage."""
    if not stages:
        return decoder.stacks
    own, period = [index for chunk in stages.first_chunks for index in chunk], stages.run.period
    found = (decoder.stacks_over(own[index::period]) for index in range(period))
    return {name: names for stacks in found for name, names in stacks.items()}


def chunk_counts(decoder: Decoder) -> list[int]:
    """Into how many equal chunks, above one, the blocks can be cut."""
    if decoder.obstacle_to_loops:
        return []
    return divisors(len(decoder.blocks) // _shortest_period(decoder))[1:]


def _shortest_period(decoder: Decoder) -> int:
    kinds = decoder.block_kinds
    return next(n for n in divisors(len(kinds)) if kinds[n:] == kinds[:-n])
