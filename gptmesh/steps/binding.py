"""The model joined to TensorFlow tensors that hold its weights, ready to build mesh graphs."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gptmesh import ops
from gptmesh.config import Config
from gptmesh.mesh.fetching import Fetcher, Storage
from gptmesh.mesh.fused import Dims
from gptmesh.mesh.packed import Packing
from gptmesh.mesh.placement import PlacementMesh, unplaced_mesh
from gptmesh.mesh.program import Program
from gptmesh.mesh.random import Noise
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.variables import VariableStore, group_of, padded
from gptmesh.mesh.weight_copies import cast_ahead, on_own_devices
from gptmesh.model.decoder import Decoder, decoder_of
from gptmesh.model.scope import Fetch, Scope
from gptmesh.model.weights import WeightSpec, weight_specs, without_adapters
from gptmesh.optim.slots import replica_axis, weight_dims
from gptmesh.runtime import sizes

logger = logging.getLogger(__name__)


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
    reference: "BoundModel | None" = None  # The frozen model that the objective compares with.

    @classmethod
    def on_one_device(cls, config: Config, weights: Mapping[str, tf.Tensor]) -> "BoundModel":
        slices = {name: [tf.convert_to_tensor(value)] for name, value in weights.items()}
        return cls(config, unplaced_mesh(), slices)

    @functools.cached_property
    def decoder(self) -> Decoder:
        return decoder_of(self.config)

    @property
    def n_vocab(self) -> int:
        assert self.config.n_vocab is not None
        return self.config.n_vocab

    def begin(self) -> tuple[Program, Scope]:
        """A new mesh graph with the model in it."""
        program = Program(self.mesh)
        return program, self.scope_in(program)

    def scope_in(self, program: Program) -> Scope:
        weights = {
            name: program.take_slices(
                self.slices[name], self.stored_dims.get(name) or padded(spec.dims, self.mesh)
            )
            for name, spec in self.decoder.weight_specs.items()
        }
        recomputes = self.config.recompute_grad or self.fetch is not None
        return Scope(weights, self.config.precision, self.fetch, recomputes)

    def without_adapters(self) -> "BoundModel":
        """The base model, on the very same weights."""
        return dataclasses.replace(self, config=without_adapters(self.config))

    def with_transposed_kernels(self) -> "BoundModel":
        """With a copy of each kernel that has its outputs first, for products with a few rows."""
        if self.fetch:  # With FSDP or offload, the whole weights must never be held.
            return self
        slices, dims = dict(self.slices), {}
        for name, spec in self.decoder.weight_specs.items():
            if spec.packable and spec.output_axes:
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

    def take_tokens(self, program: Program, tokens: tf.Tensor, first: Any = None) -> Inputs:
        """With `first`, only the tokens from that place on."""
        places = tf.range(sizes(tokens)[1])
        if first is not None:
            tokens, places = tokens[:, first:], places[first:]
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
        program, scope = self.begin()
        hidden = self._hidden(program, scope, tokens, dropout_key)
        products = ops.project(hidden, self.decoder.output_table.read(scope, hidden))
        whole = program.lower().export_to_tf_tensor(products)
        return self.decoder.head.capped(whole[: sizes(tokens)[0], :, : self.n_vocab])

    def scores(
        self, tokens: tf.Tensor, labels: tf.Tensor, positions: tf.Tensor | None = None
    ) -> dict[str, tf.Tensor]:
        """`nll`, `correct` and `mean_logit` [batch, sequence], zero where a label is -1.

        With `positions`, a row holds several examples, and each begins at position 0.
        """
        program, scope = self.begin()
        targets = self.take_rows(program, self.pad_rows(labels, -1))
        hidden = self._hidden(program, scope, tokens, packed=positions)
        table = self.decoder.output_table.read(scope, hidden)
        scores = ops.token_scores(hidden, table, targets, self.decoder.head)._asdict()
        lowering, rows = program.lower(), sizes(tokens)[0]
        return {name: lowering.export_to_tf_tensor(x)[:rows] for name, x in scores.items()}

    def preference_sums(
        self, tokens: tf.Tensor, labels: tf.Tensor, positions: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """DPO's figures summed over a batch's pairs, and the number of `pairs`."""
        assert self.reference is not None
        ours, theirs = (x.scores(tokens, labels, positions)["nll"] for x in (self, self.reference))
        examples = number_examples(positions)
        sums = ops.compare_pairs(
            ours, theirs, labels, examples, beta=self.config.dpo_beta
        )._asdict()
        del sums["slopes"]
        return sums | {"pairs": tf.math.count_nonzero(ops.pair_starts(labels, examples))}

    def _hidden(
        self,
        program: Program,
        scope: Scope,
        tokens: tf.Tensor,
        key: tf.Tensor | None = None,
        packed: tf.Tensor | None = None,
    ) -> mtf.Tensor:
        tokens = self.pad_rows(tokens)
        ids, positions, places = self.take_tokens(program, tokens)
        if key is not None:
            rows = self.take_rows(program, tf.range(sizes(tokens)[0]))
            noise = Noise(program.take(key), {"batch": rows, "sequence": places})
            scope = dataclasses.replace(scope, noise=noise)
        examples = None
        if packed is not None:
            positions, examples = (
                self.take_rows(program, self.pad_rows(x))
                for x in (plain_positions(packed), number_examples(packed))
            )
        keys = self.decoder.own_sequence(ids, places, examples)
        return self.decoder((ids, positions), dataclasses.replace(scope, keys=keys))


def number_examples(positions: tf.Tensor) -> tf.Tensor:
    """[batch, sequence]: which of its row's packed examples each token is in, from 0.

    One begins at position 0, or at ~p if it goes on counting from p, as masked documents do.
    """
    return tf.cumsum(tf.cast(positions <= 0, tf.int32), 1) - 1


def plain_positions(positions: tf.Tensor) -> tf.Tensor:
    return tf.maximum(positions, -1 - positions)


def _transposed(slices: list[tf.Tensor], order: list[int]) -> list[tf.Tensor]:
    made = {}
    for x in slices:
        if x.ref() not in made:  # Replicas in one process share a slice.
            with tf.device(x.device):
                made[x.ref()] = tf.transpose(x, order)
    return [made[x.ref()] for x in slices]


def _of_any_size(x: tf.Tensor) -> tf.Tensor:
    return tf.compat.v1.placeholder_with_default(x, [None] * x.shape.rank)


def host_device(config: Config, mesh: PlacementMesh) -> str | None:
    """With `offload`, the first CPU device that is not in the mesh."""
    if not config.offload:
        return None
    return f"/device:CPU:{0 if mesh.on_gpus else len(mesh.devices)}"


def packing_of(config: Config, spec: WeightSpec, frozen: bool = False) -> Packing | None:
    if not spec.packable or (spec.trainable and not frozen):
        return None
    return Packing(config.weight_dtype, spec.output_axes or 1, transposed=spec.output_axes > 0)


def bind_weights(
    config: Config, store: VariableStore, mesh: PlacementMesh, frozen: bool = False
) -> BoundModel:
    """The model on the store's variables. If it is `frozen`, none of them will be trained."""
    specs, store.host = weight_specs(config), host_device(config, mesh)
    can_pack, slices = bool(mesh.kernels) and not config.fetches_weights, {}
    is_narrow = config.rounds_weights and (frozen or config.lora_rank)
    if is_narrow and not can_pack and not store.variables:
        logger.warning(
            'Weights are rounded to "weight_dtype" %s but held as float32, so it saves nothing: '
            "it needs the native kernels, and neither split_weights nor offload.",
            config.weight_dtype,
        )
    for name, spec in specs.items():
        packing = packing_of(config, spec, frozen)
        dims, packed = weight_dims(config, spec), can_pack and packing is not None
        slices[name] = store.get(name, dims, mesh, packing, packed).read()
    if mesh.on_gpus and not config.offload:
        slices = {name: on_own_devices(mesh, own) for name, own in slices.items()}
    if not config.fetches_weights:
        if mesh.on_gpus:
            cast_ahead(mesh, slices, tf.as_dtype(config.precision))
        return BoundModel(config, mesh, slices)
    fetcher = Fetcher()

    def fetch_weight(name: str, stored: mtf.Tensor, after: mtf.Tensor) -> mtf.Tensor:
        storage = Storage(replica_axis(config, specs[name]), store.host, group_of(name))
        return fetcher.fetch(stored, after, padded(specs[name].dims, mesh), storage)

    stored_dims = {name: store.variables[name].dims for name in specs}
    return BoundModel(config, mesh, slices, fetch=fetch_weight, stored_dims=stored_dims)
