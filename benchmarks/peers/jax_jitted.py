"""JAX, with the whole step as one program that updates its donated buffers in place."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks import contender, inputs
from benchmarks.contender import Clock, Shape

Weights = dict[str, jax.Array]
State = tuple[Weights, Weights, Weights]  # The weights, and Adam's two means.


def mean_loss(
    weights: Weights, tokens: jax.Array, labels: jax.Array, shape: Shape, dtype: str = "float32"
) -> jax.Array:
    """Matmuls and activations are in `dtype`. The residual stream and the loss stay float32."""

    def norm(x: jax.Array, name: str) -> jax.Array:
        centred = x - x.mean(-1, keepdims=True)
        variance = jnp.square(centred).mean(-1, keepdims=True)
        scaled = centred * jax.lax.rsqrt(variance + contender.NORM_EPSILON)
        return (scaled * weights[f"{name}/g"] + weights[f"{name}/b"]).astype(dtype)

    def dense(x: jax.Array, name: str) -> jax.Array:
        return x @ weights[f"{name}/kernel"].astype(dtype) + weights[f"{name}/bias"].astype(dtype)

    def attention(x: jax.Array, name: str) -> jax.Array:
        q, k, v = (
            part.reshape(*tokens.shape, shape.n_head, -1)
            for part in jnp.split(dense(x, f"{name}/qkv"), 3, axis=-1)
        )
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        return dense(mixed.reshape(x.shape), f"{name}/o")

    def mlp(x: jax.Array, name: str) -> jax.Array:
        return dense(jax.nn.gelu(dense(x, f"{name}/c_fc"), approximate=True), f"{name}/c_proj")

    x = (weights["wte"][tokens] + weights["wpe"]).reshape(-1, shape.n_embd)
    for index in range(shape.n_layer):
        x += attention(norm(x, f"h{index}/norm_1"), f"h{index}/attn")
        x += mlp(norm(x, f"h{index}/norm_2"), f"h{index}/mlp")
    logits = (norm(x, "ln_f") @ weights["wte"].astype(dtype).T).astype(jnp.float32)
    chosen = jnp.take_along_axis(logits, labels.reshape(-1, 1), axis=-1)[:, 0]
    return (jax.nn.logsumexp(logits, axis=-1) - chosen).mean()


@functools.partial(jax.jit, static_argnames=("shape", "dtype"), donate_argnames="state")
def _train_step(
    state: State, step: int, tokens: jax.Array, labels: jax.Array, shape: Shape, dtype: str
) -> tuple[State, jax.Array]:
    weights, means, squares = (dict(part) for part in state)
    loss, gradients = jax.value_and_grad(mean_loss)(weights, tokens, labels, shape, dtype)
    norm = jnp.sqrt(sum(jnp.square(gradient).sum() for gradient in gradients.values()))
    clip = contender.CLIP_NORM / jnp.maximum(norm, contender.CLIP_NORM)
    beta1, beta2 = contender.BETAS
    for name, weight in weights.items():
        gradient = gradients[name] * clip
        means[name] = beta1 * means[name] + (1 - beta1) * gradient
        squares[name] = beta2 * squares[name] + (1 - beta2) * jnp.square(gradient)
        deviation = jnp.sqrt(squares[name] / (1 - beta2**step))
        update = means[name] / (1 - beta1**step) / (deviation + contender.EPSILON)
        if weight.ndim > 1:
            update += contender.WEIGHT_DECAY * weight
        weights[name] = weight - contender.LEARNING_RATE * update
    return (weights, means, squares), loss


def train(shape: Shape, folder: Path, clock: Clock, precision: str = "float32") -> None:
    state = _initial_state(_load_weights(folder))
    for step, (tokens, labels) in enumerate(inputs.batches(folder), start=1):
        state, loss = jax.block_until_ready(
            _train_step(state, step, tokens, labels, shape, precision)
        )
        if not clock.step(loss):
            return


def score(shape: Shape, folder: Path, clock: Clock) -> None:
    weights = _load_weights(folder)
    loss_of = jax.jit(mean_loss, static_argnames="shape")
    for tokens, labels in inputs.batches(folder):
        if not clock.step(loss_of(weights, tokens, labels, shape)):
            return


@functools.partial(jax.jit, donate_argnames="weights")
def _initial_state(weights: Weights) -> State:
    return weights, jax.tree.map(jnp.zeros_like, weights), jax.tree.map(jnp.zeros_like, weights)


def _load_weights(folder: Path) -> Weights:
    return {name: jax.device_put(array) for name, array in inputs.peer_weights(folder)}
