"""The decoder: the tree of layers that a config describes. Building it needs no TensorFlow."""

from __future__ import annotations

import collections
import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from gptmesh.config import Config
from gptmesh.config.messages import show
from gptmesh.errors import InputError
from gptmesh.model.cost import Cost, Slices
from gptmesh.model.layers.base import Layer, Tensor, Weight, WeightSpec, ops
from gptmesh.model.layers.blocks import Block
from gptmesh.model.layers.linear import Adapter, Linear
from gptmesh.model.layers.mixers import OwnSequence
from gptmesh.model.layers.norms import norm_of
from gptmesh.model.layers.positions import Embedding, Rotary
from gptmesh.model.layers.tables import TokenTable

if TYPE_CHECKING:
    from gptmesh.model.scope import Scope


@functools.lru_cache(maxsize=8)
def decoder_of(config: Config) -> Decoder:
    decoder = Decoder(
        "",
        Embedding.of(config),
        tuple(Block.of(config, *layer) for layer in enumerate(config.layer_attention)),
        norm_of(config, "ln_f"),
        own_table=TokenTable.of(config, "head") if config.no_weight_tie else None,
        soft_cap=config.logit_soft_cap,
        reversible=config.reversible,
        causal=not config.mlm_training,
        boundary_id=config.eos_id if config.mask_documents else None,
    )
    return _with_adapters(decoder, config) if config.lora_rank else decoder


def _with_adapters(decoder: Decoder, config: Config) -> Decoder:
    """Freezes every weight, and puts an adapter beside each linear layer that is a target."""
    present = {linear.name for _, linear in decoder.find(Linear)}
    targets = config.lora_targets or present
    if not present or not present.issuperset(targets):
        raise InputError(
            f'{config.source}: "lora_targets" is {show(config.lora_targets)}, but this model\'s '
            f"matrices that take adapters are {show(sorted(present))}. Choose among those."
        )

    def adapted(layer: Any) -> Layer:
        if isinstance(layer, Weight):
            return dataclasses.replace(layer, spec=dataclasses.replace(layer.spec, trainable=False))
        if isinstance(layer, Linear) and layer.name in targets:
            return dataclasses.replace(layer, adapter=Adapter.beside(layer.kernel, config))
        return layer.beside_adapters(config) if isinstance(layer, TokenTable) else layer

    return decoder.map(adapted)


@dataclasses.dataclass(frozen=True)
class Decoder(Layer):
    """Ids and positions [batch, sequence] to the last states [batch, sequence, embd]."""

    embedding: Embedding
    blocks: tuple[Block, ...]
    final_norm: Layer
    own_table: TokenTable | None  # For the output, unless that is tied to the embedding.
    soft_cap: float | None
    reversible: bool
    causal: bool
    boundary_id: int | None  # Attention does not reach back past this token.

    def forward(self, x: tuple[Tensor, Tensor], scope: Scope) -> Tensor:
        _, positions = x
        stream = self.embedding(x, scope)
        rotaries = dict.fromkeys(rotary for _, rotary in self.find(Rotary))
        scope = dataclasses.replace(scope, angles={r: r.angles(positions) for r in rotaries})
        scopes = [dataclasses.replace(scope, layer=index) for index in range(len(self.blocks))]
        if self.reversible:
            return self.final_norm(self._reversibly(stream, scopes), scope)
        for block, own in zip(self.blocks, scopes, strict=True):
            run = functools.partial(block, scope=own)
            if scope.recomputes:
                stream = ops.recompute(run, stream, (own / block.name).stored_weights)
            else:
                stream = run(stream)
        return self.final_norm(stream, scope)

    def _reversibly(self, x: Tensor, scopes: list[Scope]) -> Tensor:
        branches = []
        for block, own in zip(self.blocks, scopes, strict=True):
            inside = own / block.name
            weights = inside.stored_weights
            branches += [
                ops.Branch(functools.partial(branch, scope=inside), weights)
                for branch in block.branches
            ]
        older, newer = ops.reversible(branches, x)
        return ops.scale(older + newer, 0.5)

    def own_sequence(self, ids: Tensor, places: Tensor, examples: Tensor = None) -> OwnSequence:
        """What attention sees when there is no cache. Packed `examples` cannot see one another."""
        documents = examples  # A conversation's turns may end in the end-of-text token.
        if examples is None and self.boundary_id is not None:
            documents = ops.number_documents(ids, self.boundary_id)
        return OwnSequence(places, documents, self.causal)

    @property
    def output_table(self) -> TokenTable:
        """[vocab, embd], which turns last states into logits."""
        return self.own_table or self.embedding.table

    @property
    def head(self) -> ops.Head:
        return ops.Head(self.output_table.spec.shape[0], self.soft_cap)

    @functools.cached_property
    def weight_specs(self) -> dict[str, WeightSpec]:
        return {path: weight.spec for path, weight in self.find(Weight)}

    @property
    def trainable_names(self) -> list[str]:
        return [name for name, spec in self.weight_specs.items() if spec.trainable]

    @property
    def has_frozen_table(self) -> bool:
        """Whether at most a few of the output table's rows get a gradient."""
        return self.output_table.trained_ids is not None

    def own_flops(self, n_ctx: int) -> float:
        return (4 if self.has_frozen_table else 6) * self.output_table.spec.size

    def blocks_cost(self, on: Slices, recomputes: bool) -> Cost:
        again, whole = recomputes or self.reversible, Cost()
        for block, count in self._distinct_blocks.items():
            one = block.cost(on)
            whole += Cost(
                count * (on.stream if again else one.kept),
                one.scratch + one.kept * again,
                one.forward * count,
                (one.backward + one.forward * again) * count,
            )
        # Reversible blocks keep the last two streams, and carry a gradient for each.
        return dataclasses.replace(whole, kept=4 * on.stream) if self.reversible else whole

    @functools.cached_property
    def _distinct_blocks(self) -> collections.Counter[Block]:
        return collections.Counter(dataclasses.replace(block, name="") for block in self.blocks)


def flops_per_token(config: Config) -> float:
    """The useful arithmetic of training: none that is recomputed, masked or for frozen weights."""
    return sum(layer.own_flops(config.n_ctx) for _, layer in decoder_of(config).find(Layer))
