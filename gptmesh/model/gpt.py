"""The decoder. Its parts are in `attention`, `mlps`, `norms` and `positions`."""

import dataclasses
import functools
from collections.abc import Sequence

from gptmesh.config import Config
from gptmesh.mesh import ops
from gptmesh.mesh.random import Dropout
from gptmesh.mesh.recompute import recompute
from gptmesh.mesh.reversible import Branch, reversible
from gptmesh.mesh.shim import mtf
from gptmesh.model.attention import Keys, attention
from gptmesh.model.mlps import MLPS
from gptmesh.model.norms import NORMS
from gptmesh.model.positions import POSITIONS
from gptmesh.model.scope import Scope
from gptmesh.model.weights import Sublayer, block_name, sublayers


def hidden(tokens: mtf.Tensor, positions: mtf.Tensor, keys: Keys, model: Scope) -> mtf.Tensor:
    """Ids and positions [batch, sequence] give the last states [batch, sequence, embd]."""
    config = model.config
    x = ops.lookup(model.weight("wte", tokens), tokens)
    x, angles = POSITIONS[config.position_kind](x, positions, model)
    x = ops.drop(x, model.dropout("embedding", config.embed_dropout))
    blocks = [_branches(model, layer, keys, angles) for layer in range(config.n_layer)]
    if config.reversible:
        older, newer = reversible([branch for branches in blocks for branch in branches], x)
        x = ops.drop(older + newer, Dropout(), weight=0.5)
    else:
        for branches in blocks:
            run = functools.partial(block, branches=branches)
            keeps_all = not (config.recompute_grad or model.fetch)
            x = run(x) if keeps_all else recompute(run, x, branches[0].weights)
    return NORMS[config.norm_kind](x, model / "ln_f")


def block(x: mtf.Tensor, branches: Sequence[Branch]) -> mtf.Tensor:
    for branch in branches:
        x += branch.function(x)
    return x


def _branch(
    x: mtf.Tensor, *, part: Sublayer, layer: Scope, keys: Keys, angles: ops.Angles | None
) -> mtf.Tensor:
    """What attention or an MLP adds to the stream."""
    config, own = layer.config, layer / part.name
    y = NORMS[config.norm_kind](x, layer / part.norm)
    y = MLPS[part.kind](y, own) if part.kind in MLPS else attention(y, own, part.kind, keys, angles)
    if config.rezero:
        y = ops.amplify(y, own.weight("gain", x))
    return ops.drop(y, own.dropout("output", config.res_dropout), part.weight)


def _branches(model: Scope, index: int, keys: Keys, angles: ops.Angles | None) -> list[Branch]:
    layer = dataclasses.replace(model / block_name(model.config, index), layer=index)
    function = functools.partial(_branch, layer=layer, keys=keys, angles=angles)
    weights = layer.stored_weights
    return [
        Branch(functools.partial(function, part=part), weights)
        for part in sublayers(model.config, index)
    ]


def output_table(model: Scope, after: mtf.Tensor) -> mtf.Tensor:
    """The table [vocab, embd] that turns last states into logits."""
    return model.weight("head" if model.config.no_weight_tie else "wte", after)


def head(config: Config) -> ops.Head:
    assert config.n_vocab is not None
    return ops.Head(config.n_vocab, config.logit_soft_cap)
