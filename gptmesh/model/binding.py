"""The model joined to TensorFlow tensors that hold its weights, ready to build mesh graphs."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gptmesh.config import Config
from gptmesh.mesh import ops
from gptmesh.mesh.fused import Dims
from gptmesh.mesh.kernel import sizes
from gptmesh.mesh.placement import PlacementMesh, unplaced_mesh
from gptmesh.mesh.program import Program
from gptmesh.mesh.random import Noise
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.variables import padded
from gptmesh.model import gpt
from gptmesh.model.attention import OwnSequence
from gptmesh.model.scope import Fetch, Scope
from gptmesh.model.weights import weight_specs


class Inputs(NamedTuple):
    tokens: mtf.Tensor  # [batch, sequence]
    positions: mtf.Tensor  # [batch, sequence]
    places: mtf.Tensor  # [sequence]


@dataclasses.dataclass(frozen=True)
class BoundModel:
    config: Config
    mesh: PlacementMesh
    slices: Mapping[str, list[tf.Tensor]]  # Of each weight, one per device.
    # For weights that are stored apart from where, or how, they are computed with.
    fetch: Fetch | None = None
    stored_dims: Mapping[str, Dims] = dataclasses.field(default_factory=dict)

    @classmethod
    def on_one_device(cls, config: Config, weights: Mapping[str, tf.Tensor]) -> "BoundModel":
        slices = {name: [tf.convert_to_tensor(value)] for name, value in weights.items()}
        return cls(config, unplaced_mesh(), slices)

    @property
    def n_vocab(self) -> int:
        assert self.config.n_vocab is not None
        return self.config.n_vocab

    def begin(self) -> tuple[Program, Scope]:
        """A new mesh graph with the model in it."""
        program = Program(self.mesh)
        weights = {
            name: program.take_slices(
                self.slices[name], self.stored_dims.get(name) or padded(spec.dims, self.mesh)
            )
            for name, spec in weight_specs(self.config).items()
        }
        return program, Scope(self.config, weights, fetch=self.fetch)

    def turned(self) -> "BoundModel":
        """With a copy of each kernel that has its outputs first, for products with a few rows."""
        if self.fetch:  # Then the weights are not to be held whole even once.
            return self
        slices, dims = dict(self.slices), {}
        for name, spec in weight_specs(self.config).items():
            if name.endswith("/kernel"):
                order = np.roll(range(len(spec.dims)), spec.output_axes).tolist()
                dims[name] = [spec.dims[axis] for axis in order]
                slices[name] = _transposed(slices[name], order)
        return dataclasses.replace(self, slices=slices, stored_dims=dims)

    def take_rows(self, program: Program, x: tf.Tensor) -> mtf.Tensor:
        """Imports [batch] or [batch, sequence] of any size, after `pad_rows`."""
        dims = [("batch", self.mesh.size), ("sequence", self.config.n_ctx)][: x.shape.rank]
        return program.take(_of_any_size(x), dims)

    def take_column(self, program: Program, x: tf.Tensor) -> mtf.Tensor:
        """Imports [batch] of any size as a sequence of one."""
        return program.take(_of_any_size(x)[:, None], [("batch", self.mesh.size), ("sequence", 1)])

    def take_tokens(self, program: Program, tokens: tf.Tensor) -> Inputs:
        places = tf.range(sizes(tokens)[1])
        return Inputs(
            self.take_rows(program, tokens),
            self.take_rows(program, places + tf.zeros_like(tokens)),
            program.take(_of_any_size(places), [("sequence", self.config.n_ctx)]),
        )

    def pad_rows(self, x: tf.Tensor, value: int = 0) -> tf.Tensor:
        """Adds rows until the mesh divides the batch."""
        missing = -sizes(x)[0] % self.mesh.shards("batch")
        return tf.pad(x, [[0, missing]] + [[0, 0]] * (x.shape.rank - 1), constant_values=value)

    def logits(self, tokens: tf.Tensor, dropout_key: tf.Tensor | None = None) -> tf.Tensor:
        """[batch, sequence] of any size gives [batch, sequence, n_vocab]."""
        program, model = self.begin()
        hidden = self._hidden(program, model, tokens, dropout_key)
        products = ops.project(hidden, gpt.output_table(model, hidden))
        whole = program.lower().export_to_tf_tensor(products)
        return gpt.head(self.config).capped(whole[: sizes(tokens)[0], :, : self.n_vocab])

    def scores(self, tokens: tf.Tensor, labels: tf.Tensor) -> dict[str, tf.Tensor]:
        """`nll`, `correct` and `mean_logit` [batch, sequence], zero where a label is -1."""
        program, model = self.begin()
        targets = self.take_rows(program, self.pad_rows(labels, -1))
        hidden = self._hidden(program, model, tokens)
        table = gpt.output_table(model, hidden)
        scores = ops.token_scores(hidden, table, targets, gpt.head(self.config))._asdict()
        lowering, rows = program.lower(), sizes(tokens)[0]
        return {name: lowering.export_to_tf_tensor(x)[:rows] for name, x in scores.items()}

    def _hidden(
        self, program: Program, model: Scope, tokens: tf.Tensor, key: tf.Tensor | None = None
    ) -> mtf.Tensor:
        tokens = self.pad_rows(tokens)
        ids, positions, places = self.take_tokens(program, tokens)
        if key is not None:
            rows = self.take_rows(program, tf.range(sizes(tokens)[0]))
            noise = Noise(program.take(key), {"batch": rows, "sequence": places})
            model = dataclasses.replace(model, noise=noise)
        return gpt.hidden(ids, positions, OwnSequence.of(ids, places, self.config), model)


def _transposed(slices: list[tf.Tensor], order: list[int]) -> list[tf.Tensor]:
    made = {}
    for x in slices:
        if x.ref() not in made:  # Replicas in one process share a slice.
            with tf.device(x.device):
                made[x.ref()] = tf.transpose(x, order)
    return [made[x.ref()] for x in slices]


def _of_any_size(x: tf.Tensor) -> tf.Tensor:
    return tf.compat.v1.placeholder_with_default(x, [None] * x.shape.rank)
