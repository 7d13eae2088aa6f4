"""A training step's microbatches in a pipeline: `schedule.py` as loops, with what stages send.

Every stage runs this one program, and its own number is a tensor. Only the stream and its gradient
travel. An idle stage computes nothing, and what it sends is never read.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gptmesh.mesh.bodies import Body, loop, only_if, read_entry, slice_of, write_entry
from gptmesh.mesh.layer_loop import LayerLoop, Span
from gptmesh.mesh.pending import partial_sum, pending_parts
from gptmesh.mesh.placement import mesh_axis_of
from gptmesh.mesh.schedule import Item, Schedule
from gptmesh.mesh.shim import mtf, tf

Terms = dict[str, mtf.Tensor]  # Of sums over the microbatches, by name.
_Slices = dict[str, tf.Tensor]


class Lane(NamedTuple):
    """One model's way through the stages. The bodies take the microbatch's number."""

    embed: Body[mtf.Tensor]
    context: Body[Any]  # Makes what the layers read besides the stream and their weights.
    layers: LayerLoop
    chunk_passes: int


class Bodies(NamedTuple):
    """The first lane is trained. Any other only goes forward."""

    lanes: Sequence[Lane]
    # (the microbatch's number, each lane's last stream) gives the first one's gradient, and terms.
    loss: Body[tuple[mtf.Tensor, Terms]]
    # (the microbatch's number, the gradient of the first lane's embedding) gives terms.
    embed_gradient: Body[Terms]


def sum_in_pipeline(bodies: Bodies, schedule: Schedule) -> Terms:
    """The sums of all terms, and each trained stack's gradient. All-reduces are left pending."""
    return _Pipeline(bodies, schedule).by_name


class _Pipeline(mtf.Operation):
    def __init__(self, bodies: Bodies, schedule: Schedule) -> None:
        self._bodies, self._schedule, layers = bodies, schedule, bodies.lanes[0].layers
        layers.differentiate()
        stacks = {name: layers.weights.tensors[name] for name in layers.weights.trained}
        like = bodies.loss.results[1] | bodies.embed_gradient.results | stacks
        super().__init__([], bodies.loss.inputs[0].mesh, name="pipeline")
        self._outputs = [
            mtf.Tensor(self, x.shape, x.dtype, index=index) for index, x in enumerate(like.values())
        ]
        self.by_name = dict(zip(like, self._outputs, strict=True))

    def lower(self, lowering: mtf.Lowering) -> None:
        stage = _Stage(lowering, self._bodies, self._schedule)
        for name, (total, axes) in stage.run(self.by_name).items():
            lowering.tensors[self.by_name[name]] = partial_sum(stage.mesh, [total], axes)


class _Carried(NamedTuple):
    """From one round to the next."""

    streams: list[tf.Tensor]  # Of each lane, as they arrived at the last forward tick.
    d_stream: tf.Tensor
    kept: list[tf.Tensor]
    gradients: _Slices  # Of the stacks.
    sums: _Slices  # This stage's share of the others.


class _Stage:
    def __init__(self, lowering: mtf.Lowering, bodies: Bodies, schedule: Schedule) -> None:
        self._lowering, self._bodies, self._schedule = lowering, bodies, schedule
        self.mesh = lowering.mesh_impl(bodies.loss.inputs[0])
        self._axis, self._number = mesh_axis_of(self.mesh, "layers"), self.mesh.stage()
        self._last = schedule.stages - 1
        # The last stage passes on to the first only if that has another chunk to run.
        senders = range(self._last + (schedule.interleave > 1))
        self._onwards = [(stage, (stage + 1) % schedule.stages) for stage in senders]
        self._pending_axes: dict[str, list[int]] = {}

    def run(self, like: Terms) -> dict[str, tuple[tf.Tensor, list[int]]]:
        """Each sum's slice, with the mesh axes that it is still to be summed over."""
        lane, schedule = self._bodies.lanes[0], self._schedule
        sums = {name: self._zeros(x) for name, x in like.items()}
        gradients = {name: sums.pop(name) for name in lane.layers.weights.trained}
        streams = [self._zeros(lane.embed.results) for lane in self._bodies.lanes]
        kept = lane.layers.room_to_keep(self.mesh, schedule.n_kept * lane.chunk_passes)
        first = _Carried(streams, streams[0], kept, gradients, sums)
        last = loop(schedule.n_rounds, self._round, first)
        axes = {name: sorted([*own, self._axis]) for name, own in self._pending_axes.items()}
        axes |= lane.layers.pending_axes
        return {name: (x, axes[name]) for name, x in (last.sums | last.gradients).items()}

    def _round(self, number: tf.Tensor, carried: _Carried) -> _Carried:
        schedule, (streams, d_stream, kept, gradients, sums) = self._schedule, carried
        start, stop = schedule.forward_ticks(number)
        finished = [tf.zeros([schedule.stages, *x.shape], x.dtype) for x in streams]
        streams, kept, finished = loop(stop, self._forward, (streams, kept, finished), start)
        seeds, sums = self._losses(number * schedule.stages + self._number, finished, sums)
        start, stop = schedule.backward_ticks(number)

        def backward(tick: tf.Tensor, values: Any) -> Any:
            return self._backward(tick, seeds, kept, *values)

        d_stream, gradients, sums = loop(stop, backward, (d_stream, gradients, sums), start)
        return _Carried(streams, d_stream, kept, gradients, sums)

    def _forward(self, tick: tf.Tensor, values: Any) -> Any:
        """The last stage's `finished` ends up with the round's last streams."""
        (streams, kept, finished), lowering, lanes = values, self._lowering, self._bodies.lanes
        item = self._schedule.forward_item(tick, self._number)

        def embed(_: Any) -> list[tf.Tensor]:
            return [slice_of(lowering, lane.embed.run(lowering, item.microbatch)) for lane in lanes]

        def run(values: Any) -> Any:
            (x, *others), kept = only_if(self._is_first(item), embed, values[0]), values[1]
            x, kept = lanes[0].layers.forward(lowering, self._enter(lanes[0], item), x, kept)
            others = [
                lane.layers.forward(lowering, self._enter(lane, item), other, [])[0]
                for lane, other in zip(lanes[1:], others, strict=True)
            ]
            return [x, *others], kept

        streams, kept = only_if(item.is_real, run, (streams, kept))
        place = item.microbatch % self._schedule.stages
        finished = [write_entry(all_, place, x) for all_, x in zip(finished, streams, strict=True)]
        return [self._send(x, self._onwards) for x in streams], kept, finished

    def _losses(
        self, microbatch: tf.Tensor, finished: Sequence[tf.Tensor], sums: _Slices
    ) -> tuple[tf.Tensor, _Slices]:
        """Each stage takes one finished microbatch. The last gets all their streams' gradients."""
        others, is_last = range(self._last), tf.equal(self._number, self._last)

        def dealt(x: tf.Tensor) -> tf.Tensor:
            received = tf.add_n([self._send(x[stage], [(self._last, stage)]) for stage in others])
            return tf.where(is_last, x[self._last], received)

        x, *references = map(dealt, finished)

        def loss(values: Any) -> Any:
            x, sums = values
            dx, terms = self._bodies.loss.run(self._lowering, microbatch, x, *references)
            return slice_of(self._lowering, dx), self._added(sums, terms)

        dx, sums = only_if(microbatch < self._schedule.microbatches, loss, (x, sums))
        return tf.stack([*(self._send(dx, [(stage, self._last)]) for stage in others), dx]), sums

    def _backward(
        self,
        tick: tf.Tensor,
        seeds: tf.Tensor,
        kept: Sequence[tf.Tensor],
        dy: tf.Tensor,
        gradients: _Slices,
        sums: _Slices,
    ) -> tuple[tf.Tensor, _Slices, _Slices]:
        schedule, lane = self._schedule, self._bodies.lanes[0]
        item = schedule.backward_item(tick, self._number)
        is_last = tf.equal(self._number, self._last) & tf.equal(item.chunk, schedule.interleave - 1)
        dy = tf.where(is_last, read_entry(seeds, item.microbatch % schedule.stages), dy)

        def run(values: Any) -> Any:
            (dy, totals), span = values, self._enter(lane, item)
            return lane.layers.backward(self._lowering, span, dy, kept, totals, added=totals)

        dx, gradients = only_if(item.is_real, run, (dy, gradients))

        def embed_gradient(sums: _Slices) -> _Slices:
            terms = self._bodies.embed_gradient.run(self._lowering, item.microbatch, dx)
            return self._added(sums, terms)

        if self._bodies.embed_gradient.results:
            sums = only_if(self._is_first(item), embed_gradient, sums)
        return self._send(dx, [pair[::-1] for pair in self._onwards]), gradients, sums

    def _enter(self, lane: Lane, item: Item) -> Span:
        """Lowers an item's context, and gives its passes."""
        schedule, size = self._schedule, lane.chunk_passes
        lane.context.run(self._lowering, item.microbatch)
        return Span(
            size,
            in_model=(item.chunk * schedule.stages + self._number) * size,
            in_weights=item.chunk * size,
            in_kept=schedule.kept_at(item) * size,
        )

    def _is_first(self, item: Item) -> tf.Tensor:
        """Whether the item begins with the embedding."""
        return item.is_real & tf.equal(self._number, 0) & tf.equal(item.chunk, 0)

    def _added(self, sums: _Slices, terms: Mapping[str, mtf.Tensor]) -> _Slices:
        sums = dict(sums)
        for name, term in terms.items():
            [part], axes = pending_parts(self._lowering.tensors[term])
            known = self._pending_axes.setdefault(name, axes)
            assert known == axes, f"the terms of {name} are partial sums over different axes"
            sums[name] += part
        return sums

    def _send(self, x: tf.Tensor, pairs: Sequence[tuple[int, int]]) -> tf.Tensor:
        return self.mesh.permute(x, self._axis, pairs)

    def _zeros(self, like: mtf.Tensor) -> tf.Tensor:
        return tf.zeros(self.mesh.slice_shape(like.shape), like.dtype)
