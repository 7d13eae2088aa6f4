"""The model and the objective, cut into the pieces of work that a pipeline's stages run."""

import functools
from collections.abc import Sequence

from gptmesh.mesh.bodies import Body, given, given_index
from gptmesh.mesh.layer_loop import LayerLoop
from gptmesh.mesh.microbatches import microbatch_of
from gptmesh.mesh.pipeline import Bodies, Lane, Terms, sum_in_pipeline
from gptmesh.mesh.schedule import Schedule
from gptmesh.mesh.shim import mtf
from gptmesh.model.objective import Prediction
from gptmesh.model.scope import Scope, Tokens
from gptmesh.steps.batch import Batch, Part
from gptmesh.steps.stacks import StackedModel


def sum_over_stages(batch: Batch, model: StackedModel, second: StackedModel | None) -> Terms:
    """The sum of each of the objective's metrics, and the gradient of each of `model.trained`."""
    pieces = [_Pieces(batch, model, is_trained=True)]
    pieces += [_Pieces(batch, second, is_trained=False)] if second else []
    lanes, first = [x.lane() for x in pieces], pieces[0]
    streams = [given(lane.embed.results) for lane in lanes]
    bodies = Bodies(
        lanes,
        Body(functools.partial(_loss, batch, pieces), first.new_index(), *streams),
        Body(first.embed_gradient, first.new_index(), given(streams[0])),
    )
    count = batch.n_microbatches if batch.n_used is None else batch.n_used
    return sum_in_pipeline(bodies, Schedule(first.stages.n_stages, first.stages.interleave, count))


class _Pieces:
    def __init__(self, batch: Batch, model: StackedModel, is_trained: bool) -> None:
        assert model.bound.stages is not None
        self._batch, self._model, self._is_trained = batch, model, is_trained
        self._decoder, self.stages = model.bound.decoder, model.bound.stages

    def new_index(self) -> mtf.Tensor:
        return given_index(self._batch.columns["tokens"].mesh)

    def lane(self) -> Lane:
        embed, context = (Body(x, self.new_index()) for x in (self._embed, self._context))
        one_pass, names = self._decoder.one_pass(self.stages.run, context.results)
        layers = LayerLoop(one_pass, embed.results, self._model.stacked(names))
        return Lane(embed, context, layers, self.stages.chunk_passes)

    def embed_gradient(self, index: mtf.Tensor, dx: mtf.Tensor) -> Terms:
        x, operations = dx.graph.capture_operations(lambda: self._embed(index))
        return self.gradients([x], [dx], operations)[0]

    def predict(self, stream: mtf.Tensor) -> tuple[Prediction, mtf.Tensor]:
        return self._model.predict(self._decoder.last_states(stream, self._model.scope))

    def gradients(
        self,
        ends: Sequence[mtf.Tensor],
        seeds: Sequence[mtf.Tensor],
        operations: Sequence[mtf.Operation],
        *others: mtf.Tensor,
    ) -> tuple[Terms, list[mtf.Tensor]]:
        """Of the trained weights that the operations reach, and of `others`."""
        weights = self._model.trained
        found = mtf.gradients(ends, [*weights.values(), *others], seeds, operations)
        reached = {name: x for name, x in zip(weights, found, strict=False) if x is not None}
        return reached, found[len(weights) :]

    def part(self, index: mtf.Tensor) -> Part:
        columns, count = self._batch.columns, self._batch.n_microbatches
        return {name: microbatch_of(x, index, count) for name, x in columns.items()}

    def _inputs(self, index: mtf.Tensor) -> tuple[Tokens, Scope]:
        batch, part, scope = self._batch, self.part(index), self._model.scope
        return batch.tokens(part), batch.for_training(scope, part) if self._is_trained else scope

    def _embed(self, index: mtf.Tensor) -> mtf.Tensor:
        return self._decoder.embedding(*self._inputs(index))

    def _context(self, index: mtf.Tensor) -> Scope:
        return self._decoder.reading(*self._inputs(index))


def _loss(
    batch: Batch, pieces: Sequence[_Pieces], index: mtf.Tensor, x: mtf.Tensor, *others: mtf.Tensor
) -> tuple[mtf.Tensor, Terms]:
    model, part = pieces[0], pieces[0].part(index)
    (prediction, table), operations = x.graph.capture_operations(lambda: model.predict(x))
    reference = pieces[1].predict(*others)[0] if others else None
    sums, seeds = batch.loss(part, batch.tokens(part), prediction, reference)
    gradients, [dx] = model.gradients([prediction.hidden, table], seeds, operations, x)
    return dx, sums | gradients
