"""The model joined to TensorFlow tensors that hold its weights, ready to build mesh graphs."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

from gptmesh.config import Config
from gptmesh.mesh.fetching import Fetcher, Storage
from gptmesh.mesh.fused import Dims
from gptmesh.mesh.layer_loop import Stack
from gptmesh.mesh.placement import PlacementMesh, unplaced_mesh
from gptmesh.mesh.program import Program
from gptmesh.mesh.resident import ResidentStore, Staged
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.simd import SimdMesh
from gptmesh.mesh.variables import VariableStore, group_of, padded
from gptmesh.model.decoder import Decoder, decoder_of
from gptmesh.model.layers.base import StateSpec
from gptmesh.model.scope import Fetch, Scope, StateKey, Tokens
from gptmesh.model.stages import Stages, stacks_of, stages_of
from gptmesh.model.weights import packing_of, weight_specs, without_adapters
from gptmesh.optim.slots import replica_axis, weight_dims
from gptmesh.runtime import sizes

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class BoundModel:
    config: Config
    mesh: PlacementMesh
    slices: Mapping[str, list[tf.Tensor]]  # Of each weight, one per device.
    # For weights that are stored apart from where, or how, they are computed with.
    fetch: Fetch | None = None
    # On the `xla` engine: what reads each of `decoder.stacks` that is held as one array.
    held_stacks: Mapping[str, Callable[[], Stack]] = dataclasses.field(default_factory=dict)
    reference: "BoundModel | None" = None  # The frozen model that the objective compares with.
    n_reference_ids: int | None = None  # How many of this model's ids that one has, if not all.
    # In a pipeline, `slices` has the first stage's names, and under them each stage's own values.
    stages: Stages | None = None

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

    @property
    def trainable_names(self) -> list[str]:
        """Of the weights in `slices`."""
        return [name for name in self.decoder.trainable_names if name in self.slices]

    @property
    def state_specs(self) -> dict[StateKey, list[StateSpec]]:
        """What a device holds for decoding."""
        specs, stages = self.decoder.state_specs, self.stages
        return {key: x for key, x in specs.items() if not (stages and stages.stage_of(key[0]))}

    def begin(self) -> tuple[Program, Scope]:
        """A new mesh graph with the model in it."""
        program = Program(self.mesh)
        return program, self.scope_in(program)

    def stored_dims(self, name: str) -> Dims:
        spec = self.decoder.weight_specs[name]
        return padded(weight_dims(self.config, spec) if self.fetch else spec.dims, self.mesh)

    def scope_in(self, program: Program) -> Scope:
        weights = {
            name: program.take_slices(self.slices[name], self.stored_dims(name))
            for name in self.decoder.weight_specs
            if name in self.slices
        }
        recomputes = self.config.recompute_grad or self.fetch is not None
        chunks = self.stages.first_chunks if self.stages else ()
        return Scope(weights, self.config.activation_dtype, self.fetch, recomputes, chunks=chunks)

    def without_adapters(self) -> "BoundModel":
        """The base model, on the very same weights."""
        return dataclasses.replace(self, config=without_adapters(self.config))

    def take_rows(self, program: Program, x: tf.Tensor) -> mtf.Tensor:
        """Imports [batch] or [batch, sequence] of any size, after `pad_rows`."""
        dims = [("batch", self.mesh.size), ("sequence", self.config.n_ctx)][: x.shape.rank]
        return program.take(_of_any_size(x), dims)

    def take_column(self, program: Program, x: tf.Tensor) -> mtf.Tensor:
        """Imports [batch] of any size as a sequence of one."""
        return program.take(_of_any_size(x)[:, None], [("batch", self.mesh.size), ("sequence", 1)])

    def take_tokens(self, program: Program, ids: tf.Tensor, start: Any = 0) -> Tokens:
        """Imports [batch, sequence] of any size, whose first column is at position `start`."""
        indices = start + tf.range(sizes(ids)[1])
        return Tokens(
            self.take_rows(program, ids),
            self.take_rows(program, indices + tf.zeros_like(ids)),
            program.take(_of_any_size(indices), [("sequence", self.config.n_ctx)]),
        )

    def pad_rows(self, x: tf.Tensor, value: int = 0) -> tf.Tensor:
        """Adds rows until the mesh divides the batch."""
        missing = -sizes(x)[0] % self.mesh.shards("batch")
        return tf.pad(x, [[0, missing]] + [[0, 0]] * (x.shape.rank - 1), constant_values=value)


def _of_any_size(x: tf.Tensor) -> tf.Tensor:
    return tf.compat.v1.placeholder_with_default(x, [None] * x.shape.rank)


def host_device(config: Config, mesh: PlacementMesh) -> str | None:
    """With `offload`, the first CPU device that is not in the mesh."""
    return f"/device:CPU:{len(mesh.devices)}" if config.offload else None


def bind_weights(
    config: Config,
    store: VariableStore,
    mesh: PlacementMesh,
    frozen: bool = False,
    may_loop: bool = True,
) -> BoundModel:
    """The model on the store's variables. If it is `frozen`, none of them will be trained.

    Without `may_loop`, no training step will run it, so no weights are held stacked.
    """
    specs, store.host = weight_specs(config), host_device(config, mesh)
    can_pack = bool(mesh.kernels) and not config.fetches_weights
    is_narrow = config.rounds_weights and (frozen or config.lora_rank)
    if is_narrow and not (can_pack or isinstance(mesh, SimdMesh) or store.variables):
        logger.warning(
            'Weights are rounded to "weight_dtype" %s but held as float32, so it saves nothing: '
            "it needs the native kernels, and neither split_weights nor offload.",
            config.weight_dtype,
        )
    decoder, stages = decoder_of(config), stages_of(config)
    if stages:
        assert isinstance(store, ResidentStore)
        names = [block.name for block in decoder.blocks]
        store.staged = {
            name: Staged(stages.stage_of(index), names[stages.first_peer(index)])
            for index, name in enumerate(names)
        }
    for name, spec in specs.items():
        packing = packing_of(config, spec, frozen)
        store.get(name, weight_dims(config, spec), mesh, packing, can_pack and packing is not None)
    held_stacks = {}
    if may_loop and isinstance(store, ResidentStore) and isinstance(mesh, SimdMesh):
        for name, members in stacks_of(decoder, stages).items():
            if frozen or not specs[name].trainable:
                held_stacks[name] = store.stacked(members, mesh)
    slices = {name: x.read() for name in specs if not (x := store.variables[name]).stage}
    if not config.fetches_weights:
        return BoundModel(config, mesh, slices, held_stacks=held_stacks, stages=stages)
    fetcher = Fetcher()

    def fetch_weight(name: str, stored: mtf.Tensor, after: mtf.Tensor) -> mtf.Tensor:
        storage = Storage(replica_axis(config, specs[name]), store.host, group_of(name))
        return fetcher.fetch(stored, after, padded(specs[name].dims, mesh), storage)

    return BoundModel(config, mesh, slices, fetch_weight, held_stacks, stages=stages)
