"""The decoder: the tree of layers that a config describes. Building it needs no TensorFlow."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gptmesh.config import Config
from gptmesh.config.messages import show
from gptmesh.errors import InputError
from gptmesh.model.layers.attention import Attention
from gptmesh.model.layers.base import CACHED, Layer, StatefulLayer, StateSpec, Weight, WeightSpec
from gptmesh.model.layers.block_embeddings import BlockEmbeddings
from gptmesh.model.layers.blocks import Block
from gptmesh.model.layers.linear import Adapter, Linear
from gptmesh.model.layers.norms import norm_of
from gptmesh.model.layers.positions import Embedding, Rotary
from gptmesh.model.layers.tables import TokenTable
from gptmesh.model.lazy import Tensor, ops
from gptmesh.model.repeats import Run, find_runs
from gptmesh.model.scope import Scope, StateKey, Tokens


@functools.lru_cache(maxsize=8)
def decoder_of(config: Config) -> Decoder:
    decoder = Decoder(
        "",
        Embedding.of(config),
        BlockEmbeddings.of(config) if config.per_layer_embd else None,
        tuple(Block.of(config, index) for index in range(config.n_layer)),
        norm_of(config, "ln_f"),
        own_table=TokenTable.of(config, "head") if config.no_weight_tie else None,
        logit_divisor=config.logit_divisor,
        soft_cap=config.logit_soft_cap,
        reversible=config.reversible,
        boundary_id=config.eos_id if config.mask_documents else None,
        can_share_prefixes=_can_share_prefixes(config),
    )
    return _with_adapters(decoder, config) if config.lora_rank else decoder


def _can_share_prefixes(config: Config) -> bool:
    """Only causal softmax attention reads `last_readers`, and a window goes by place in the row."""
    kinds = {"global", "none"}
    if config.local_attention_radius >= config.n_ctx:
        kinds.add("local")
    return kinds.issuperset(config.layer_attention) and not config.mlm_training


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


def _recomputed(block: Block, stream: Tensor, scope: Scope) -> Tensor:
    """Whatever else enters or leaves the block must be named, so that it gets its gradient."""
    shared = dict(scope.shared)
    others = [*(scope / block.name).stored_weights, *(x for kv in shared.values() for x in kv)]
    if scope.block_embedding is not None:
        others.append(scope.block_embedding)

    def run(x: Tensor) -> list[Tensor]:
        own = dataclasses.replace(scope, shared=dict(shared))
        return [block(x, own), *own.shared.get(scope.layer, ())]

    stream, *kv = ops.recompute(run, stream, others)
    if kv:
        scope.shared[scope.layer] = kv
    return stream


@dataclasses.dataclass(frozen=True)
class Decoder(Layer):
    """Tokens to the last states [batch, sequence, embd]."""

    embedding: Embedding
    block_embeddings: BlockEmbeddings | None
    blocks: tuple[Block, ...]
    final_norm: Layer
    own_table: TokenTable | None  # For the output, unless that is tied to the embedding.
    logit_divisor: float
    soft_cap: float | None
    reversible: bool
    boundary_id: int | None  # Outside decoding, this token begins a new document.
    can_share_prefixes: bool  # With `Tokens.last_readers`, a tree gives what its sequences give.

    def forward(self, x: Tokens, scope: Scope) -> Tensor:
        stream, scope = self.embedding(x, scope), self.reading(x, scope)
        embeddings = [None] * len(self.blocks)
        if self.block_embeddings:
            embeddings = self.block_embeddings(stream, scope)
        scopes = [
            dataclasses.replace(scope, layer=index, block_embedding=embedding)
            for index, embedding in enumerate(embeddings)
        ]
        stream = (self._reversibly if self.reversible else self._in_turn)(stream, scopes)
        return self.last_states(stream, scope)

    def reading(self, x: Tokens, scope: Scope) -> Scope:
        """The scope in which the blocks read these tokens."""
        assert x.last_readers is None or self.can_share_prefixes
        # Rows that number their own examples are not cut, since a turn may end in end-of-text.
        if x.documents is None and scope.states is None and self.boundary_id is not None:
            x = x._replace(documents=ops.number_documents(x.ids, self.boundary_id))
        rotaries = dict.fromkeys(rotary for _, rotary in self.find(Rotary))
        angles = {rotary: rotary.angles(x.positions) for rotary in rotaries}
        return dataclasses.replace(scope, tokens=x, angles=angles, shared={})

    def last_states(self, stream: Tensor, scope: Scope) -> Tensor:
        # The logits are linear in these states, so every user of the output table is served.
        return ops.scale(self.final_norm(stream, scope), 1 / self.logit_divisor)

    def _in_turn(self, stream: Tensor, scopes: list[Scope]) -> Tensor:
        if chunks := scopes[0].chunks:
            for chunk in chunks:
                stream = self._relayed(stream, {index: scopes[index] for index in chunk})
            return stream
        repeat = scopes[0].repeat
        for run in self.runs if repeat else [Run(0, len(self.blocks), 1)]:
            if repeat and run.passes > 1:
                one_pass, names = self.one_pass(run, scopes[0])
                stream = repeat(one_pass, stream, names)
            else:
                stream = self._apply(stream, {index: scopes[index] for index in run.first_pass})
        return stream

    def _apply(self, stream: Tensor, scopes: Mapping[int, Scope]) -> Tensor:
        """Runs the blocks of those numbers."""
        for index, scope in scopes.items():
            block = self.blocks[index]
            stream = _recomputed(block, stream, scope) if scope.recomputes else block(stream, scope)
        return stream

    def _relayed(self, stream: Tensor, scopes: Mapping[int, Scope]) -> Tensor:
        """Runs those blocks, and then each later stage's in their place."""
        scope = scopes[min(scopes)]
        assert scope.noise is None, "dropout would take every stage's layers for the first one's"
        states = {} if scope.states is None else scope.states
        keys = [key for key in states if key[0] in scopes]

        def flat() -> list[Tensor]:
            return [x for key in keys for x in states[key]]

        def replace_states(tensors: Iterator[Tensor]) -> None:
            states.update({key: [next(tensors) for _ in states[key]] for key in keys})

        def run(x: Tensor, *state: Tensor) -> list[Tensor]:
            replace_states(iter(state))
            return [self._apply(x, scopes), *flat()]

        weights = [scope.weights[name] for index in scopes for name in self._weights_of(index)]
        stream, *state = ops.relay(run, stream, flat(), weights)
        replace_states(iter(state))
        return stream

    def one_pass(self, run: Run, scope: Scope) -> tuple[Any, list[str]]:
        """The layer of a loop over a run, and the names of its weights."""

        def layer(x: Tensor, turn: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
            noise = scope.noise and dataclasses.replace(scope.noise, turn=turn)
            own = dataclasses.replace(scope, weights=weights, noise=noise)

            def of_block(index: int) -> Scope:
                twins = tuple((n, self.blocks[n].name) for n in run.twins_of(index))
                return dataclasses.replace(own, layer=index, twins=twins)

            return self._apply(x, {index: of_block(index) for index in run.first_pass})

        return layer, [name for index in run.first_pass for name in self._weights_of(index)]

    def _weights_of(self, index: int) -> list[str]:
        """The names of a block's."""
        return [path for path, _ in self.blocks[index].find(Weight)]

    def stacks_over(self, blocks: Iterable[int]) -> dict[str, tuple[str, ...]]:
        """For each weight of the first of these equal blocks, its name in all of them."""
        return {names[0]: names for names in zip(*map(self._weights_of, blocks), strict=True)}

    @functools.cached_property
    def obstacle_to_loops(self) -> str | None:
        """A loop carries one stream, and gives each pass weights of its own. So does a pipeline."""
        found = {
            'is "reversible"': self.reversible,
            'has "per_layer_embd"': self.block_embeddings,
            "shares keys and values between layers": any(
                layer.shares_kv for _, layer in self.find(Attention)
            ),
            'has "share_parameters"': len({block.name for block in self.blocks}) < len(self.blocks),
        }
        return next(filter(found.get, found), None)

    @functools.cached_property
    def block_kinds(self) -> list[Block]:
        """Two are equal if their blocks differ only in their weights' values."""
        return [dataclasses.replace(block, name="") for block in self.blocks]

    @functools.cached_property
    def runs(self) -> list[Run]:
        if self.obstacle_to_loops:
            return [Run(0, len(self.blocks), 1)]
        return find_runs(self.block_kinds)

    @functools.cached_property
    def stacks(self) -> dict[str, tuple[str, ...]]:
        """For each weight of a loop's first pass, its name in every pass."""
        return {
            name: names
            for run in self.runs
            for index in (run.first_pass if run.passes > 1 else ())
            for name, names in self.stacks_over(run.twins_of(index)).items()
        }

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

    @functools.cached_property
    def state_specs(self) -> dict[StateKey, list[StateSpec]]:
        found = [
            ((index, path), layer.init_state())
            for index, block in enumerate(self.blocks)
            for path, layer in block.find(StatefulLayer)
        ]
        assert len(dict(found)) == len(found), "two layers with state have one path: name them"
        return dict(found)

    @property
    def can_rewind(self) -> bool:
        """Whether the state after some tokens also serves for any beginning of them."""
        return all(CACHED in spec.dims for own in self.state_specs.values() for spec in own)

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
