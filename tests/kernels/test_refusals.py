"""A kernel never trusts its caller."""

import itertools

import numpy as np
import pytest

from gptmesh.runtime import tf
from tests.kernels.harness import BUILDS, load

F, I32 = tf.float32, tf.int32


def ones(*shape):
    return np.ones(shape, np.float32)


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape)


HEADS = {"q": ones(2, 5, 4, 6), "k": ones(2, 7, 2, 6), "v": ones(2, 7, 2, 6)}
HEADS |= {"query_indices": counting(5), "key_indices": counting(7), "key": np.int32(1)}
HEADS |= {"query_documents": counting(2, 5), "key_documents": counting(2, 7)}
HEADS |= {"row_numbers": counting(2), "head_numbers": counting(4)}
ATTENTION = {"window": 3, "causal": 1, "scale": 1, "rate": 0.1, "soft_cap": 2}
GATED = {"x": ones(3, 5), "linear": ones(3, 5), "bias": ones(5), "linear_bias": ones(5)}
LOGITS = {"logits": ones(3, 5), "labels": counting(3), "ids": counting(5)}
PRODUCT = {"summed_axes": 1, "transpose_a": 0, "int16": 1, "decoding": 1, "n_axes": 1, "axis_0": 5}
TAPS = dict.fromkeys(("x", "pre", "post"), ones(2, 3, 5)) | {"taps": ones(4, 5), "bias": ones(5)}
PACKED = {"documents": counting(2, 3)}


def delta_rule(length):
    inputs = dict.fromkeys("qk", ones(2, length, 2, 5)) | dict.fromkeys("vz", ones(2, length, 4, 6))
    inputs |= dict.fromkeys("ab", ones(2, length, 4))
    return inputs | {"a_log": ones(4), "dt_bias": ones(4), "gain": ones(6)}


# A sound call of each kernel: its inputs, its outputs' types and its settings.
CALLS = {
    "matmul": (
        {"a": ones(3, 4), "b": ones(4, 5), "bias": ones(5), "addend": ones(3, 5)},
        [F],
        PRODUCT | {"transpose_b": 0, "row_axes": 1},
    ),
    "matmul packed": (
        {"a": ones(3, 70), "b": np.zeros((1, 2, 1088), np.uint8), "addend": ones(3, 5)},
        [F],
        PRODUCT | {"transpose_b": 1, "n_matrix_rows": 5, "n_matrix_columns": 70},
    ),
    "lookup": (
        {"table": ones(5, 3), "ids": counting(2, 2), "rows": counting(5)},
        [F],
        {"n_rows": 5, "row_axes": 1},
    ),
    "lookup_gradient": (
        {"dy": ones(2, 2, 3), "ids": counting(2, 2), "rows": counting(5), "addend": ones(5, 3)},
        [F],
        {"n_rows": 5},
    ),
    "attention": (HEADS, [F, F], ATTENTION),
    "attention_gradient": (
        HEADS
        | {
            "dy": HEADS["q"],
            "y": HEADS["q"],
            "log_total": ones(2, 4, 5),
            "d_log_total": ones(2, 4, 5),
        },
        [F] * 3,
        ATTENTION,
    ),
    "cached_attention": (
        {"q": ones(2, 1, 4, 6), "k": ones(2, 1, 2, 6), "v": ones(2, 1, 2, 6)}
        | {"keys": ones(2, 2, 5, 6), "values": ones(2, 2, 5, 6), "positions": counting(2)},
        [F] * 4,
        {"scale": 1, "window": 3, "soft_cap": 2},
    ),
    "convolution": (TAPS | PACKED, [F], {"silu": 1}),
    "convolution prefill": (
        TAPS | {"state": ones(2, 4, 5), "lengths": counting(2)},
        [F] * 2,
        {"silu": 0},
    ),
    "convolution_gradient": (TAPS | PACKED | {"dy": ones(2, 3, 5)}, [F] * 5, {"silu": 1}),
    "delta_rule": (delta_rule(3) | PACKED, [F], {"epsilon": 1}),
    "delta_rule prefill": (
        delta_rule(3) | {"state": ones(2, 4, 5, 6), "lengths": counting(2)},
        [F] * 2,
        {"epsilon": 1},
    ),
    "delta_rule_gradient": (
        delta_rule(3) | PACKED | {"dy": ones(2, 3, 4, 6)},
        [F] * 9,
        {"epsilon": 1},
    ),
    "delta_step": (
        delta_rule(1) | {"state": ones(2, 4, 5, 6), "positions": counting(2)},
        [F] * 2,
        {"epsilon": 1},
    ),
    "rotate": (
        {"x": ones(2, 3, 2, 4), "cos": ones(2, 3, 2), "sin": ones(2, 3, 2)},
        [F],
        {"direction": 1, "pairs": 2},
    ),
    "norm": (
        {"x": ones(3, 5), "gain": ones(5), "bias": ones(5)},
        [F] * 3,
        {"centred": 1, "epsilon": 1},
    ),
    "norm_gradient": (
        {"x": ones(3, 5), "dy": ones(3, 5), "gain": ones(5), "addend": ones(3, 5)}
        | {"inverse_std": ones(3), "mean": ones(3)},
        [F] * 3,
        {},
    ),
    "activate": (GATED, [F], {"kind": 0}),
    "activate_gradient": (GATED | {"dy": ones(3, 5)}, [F] * 4, {"kind": 0}),
    "activate_gradient by row": (
        {"x": ones(3, 2), "linear": ones(3, 2, 5), "dy": ones(3, 2, 5)},
        [F] * 2,
        {"kind": 6},
    ),
    "add": ({"x": ones(3, 5), "bias": ones(5), "addend": ones(3, 5)}, [F], {"row_axes": 1}),
    "dropout": (
        {"x": ones(2, 3, 5), "addend": ones(2, 3, 5), "key": np.int32(1)}
        | {"rows": counting(2), "indices": counting(3), "features": counting(5)},
        [F],
        {"rate": 0.1, "weight": 1},
    ),
    "score_logits": (LOGITS, [F] * 4 + [I32], {"n_vocab": 5, "soft_cap": 2}),
    "cross_entropy": (
        LOGITS | {"weight": np.float32(1), "log_z": ones(3)},
        [F],
        {"n_vocab": 5, "z_loss": 0, "soft_cap": 2},
    ),
    "reverse_kl": (
        LOGITS | {"ids": counting(5), "teacher_logits": ones(3, 5), "weight": np.float32(1)},
        [F, F],
        {"n_vocab": 5, "soft_cap": 2, "teacher_soft_cap": 3},
    ),
    "multiply": ({"x": ones(3, 5), "factors": ones(3), "addend": ones(3, 5)}, [F], {}),
    "reshape": ({"x": ones(3, 4)}, [F], {"n_axes": 2, "axis_0": 2, "axis_1": 6}),
    "sample": (
        {"logits": ones(3, 1, 70), "seen": counting(3, 2), "seed": np.int64(1)}
        | {"n_sampled": counting(3), "numbers": counting(3), "logprobs": np.True_}
        | dict.fromkeys(("temperature", "top_p", "repetition_penalty"), np.float32(0.5))
        | {"top_k": np.int32(2)},
        [I32, F, F],
        {"n_vocab": 70, "n_ids": 69, "soft_cap": 3},
    ),
    "nesterov": (
        {"gradient": ones(3, 5), "m": ones(3, 5), "numbers": ones(2), "apply": np.True_},
        [F, F],
        {"beta": 0.9},
    ),
    "descend": (
        {"direction": ones(3, 5), "weight": ones(3, 5), "numbers": ones(2), "apply": np.True_},
        [tf.bool, F],
        {"scale": 1, "decay": 0},
    ),
    "orthogonalize": (
        {"x0": ones(3, 5), "x1": ones(3, 5)},
        [F, F],
        {"rows": 3, "columns": 5, "steps": 2, "int16": 1}
        | dict.fromkeys(("a", "b", "c", "smallest_norm"), 1),
    ),
    "clip": (
        {"squares": ones(3), "loss": ones(1), "scale": ones(1)},
        [F, tf.bool, F],
        {"limit": 1},
    ),
    "split": ({"x": ones(5, 2)}, [F] * 3, {"rows": 2}),
    "concat": ({"x0": ones(3, 5), "x1": ones(2, 5)}, [F], {}),
    "adamw": (
        dict.fromkeys(("gradient", "weight", "m", "v"), ones(3, 5))
        | {"numbers": ones(4), "apply": np.True_},
        [tf.bool, F, F, F],
        {"beta1": 0.9, "beta2": 0.9, "epsilon": 1, "decay": 0},
    ),
}
# Inputs that are right with any number of rows.
ANY_LENGTH = {"lookup": ["ids"], "norm": ["x"], "clip": ["squares"]}
ANY_LENGTH |= {"orthogonalize": ["x0", "x1"], "concat": ["x0", "x1"]}
ANY_LENGTH |= {"convolution": ["taps"], "convolution_gradient": ["taps"]}


def outcomes(name, variants):
    """The error of each variant of a call, or None."""
    kernels, errors = load(BUILDS[0]), []
    with tf.Graph().as_default():
        calls = [
            kernels.run(
                name.split()[0],
                {key: tf.constant(x) for key, x in inputs.items()},
                [(dtype, None) for dtype in types],
                **settings,
            )
            for inputs, types, settings in variants
        ]
        settings = tf.compat.v1.ConfigProto()
        settings.graph_options.rewrite_options.disable_meta_optimizer = True
        with tf.compat.v1.Session(config=settings) as session:
            for call in calls:
                try:
                    session.run(call)
                    errors.append(None)
                except tf.errors.InvalidArgumentError as error:
                    errors.append(error.message)
    return errors


@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_shape_or_type_or_a_missing_part_is_an_error(name):
    inputs, types, settings = sound = CALLS[name]
    faults = {"an input too many": (inputs | {"other": ones(1)}, types, settings)}
    faults["an output too many"] = inputs, [*types, F], settings
    faults["outputs of the wrong type"] = inputs, [tf.float16] * len(types), settings
    for key, x in inputs.items():
        wrong = {"of the wrong type": x.astype(np.float16), "empty": x.reshape(-1)[:0]}
        if key not in ANY_LENGTH.get(name, ()):
            wrong["too large"] = np.concatenate([np.atleast_1d(x)] * 2)
        faults |= {f"{key} {how}": (inputs | {key: y}, types, settings) for how, y in wrong.items()}
    for key in settings:
        faults[f"no {key}"] = inputs, types, {k: x for k, x in settings.items() if k != key}
    if name in ("norm", "activate"):
        faults["x without axes"] = inputs | {"x": np.float32(1)}, types, settings
    first, *errors = outcomes(name, [sound, *faults.values()])
    assert first is None
    assert [fault for fault, error in zip(faults, errors, strict=True) if error is None] == []


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("lookup", {"ids": np.int32([[0, 5]])}, "id 5 is outside"),
        ("lookup", {"ids": np.int32([[0, -1]])}, "id -1 is outside"),
        ("lookup_gradient", {"ids": counting(2, 2) + 2**30}, "is outside"),
        ("cross_entropy", {"labels": np.int32([0, 5, 0])}, "label 5 is outside"),
        ("reverse_kl", {"n_vocab": 6}, "whole vocabulary"),
        ("reverse_kl", {"teacher_soft_cap": -1}, "teacher_soft_cap"),
        ("score_logits", {"labels": np.int32([0, 2**31 - 1, 0])}, "is outside"),
        ("score_logits", {"ids": counting(5) - 3}, "negative"),
        ("attention", {"key_indices": counting(7)[::-1]}, "not consecutive"),
        ("attention", {"k": ones(2, 7, 3, 6), "v": ones(2, 7, 3, 6)}, "do not divide"),
        ("attention", {"rate": 1}, "rate"),
        ("cached_attention", {"positions": np.int32([-1, 0])}, "outside"),
        ("cached_attention", {"positions": np.int32([1, 5])}, "outside"),
        ("convolution", {"taps": ones(65, 5)}, "more than 64 taps"),
        ("convolution", {"taps": ones(4, 6)}, "differ in channels"),
        ("convolution prefill", {"lengths": np.int32([0, 4])}, "outside its row"),
        ("delta_rule prefill", {"lengths": np.int32([-1, 3])}, "outside its row"),
        ("delta_rule", dict.fromkeys("qk", ones(2, 3, 3, 5)), "do not divide"),
        ("delta_rule", dict.fromkeys("qk", ones(2, 2, 2, 5)), "differ in batch or sequence"),
        ("delta_step", delta_rule(2), "more than one position"),
        ("matmul", {"axis_0": 4}, "do not fit"),
        ("matmul", {"summed_axes": 3}, "summed_axes"),
        ("matmul packed", {"n_matrix_columns": 129}, "do not hold"),
        ("matmul packed", {"b": np.zeros((5, 2, 3), np.uint8)}, "no known format"),
        ("sample", {"n_vocab": 71}, "n_vocab"),
        ("sample", {"n_ids": 71}, "n_ids"),
        ("sample", {"soft_cap": -1}, "soft_cap"),
        ("sample", {"logits": ones(3, 2, 70)}, "one position"),
        ("activate", {"kind": 7}, "kind"),
        ("activate", {"kind": float("nan")}, "kind"),
    ],
)
def test_a_wrong_id_or_setting_is_named(name, changes, words):
    inputs, types, settings = CALLS[name]
    inputs, settings = (
        {k: changes.get(k, x) for k, x in own.items()} for own in (inputs, settings)
    )
    [error] = outcomes(name, [(inputs, types, settings)])
    assert words in error


def test_an_unknown_kernel_is_an_error():
    [error] = outcomes("nonsense", [({"x": ones(1)}, [F], {})])
    assert "no program of known kernels" in error


@pytest.mark.parametrize("name", CALLS)
def test_any_mix_of_sizes_is_computed_or_refused(name):
    """Under AddressSanitizer, this finds a size that a kernel forgets to check."""
    (inputs, types, settings), variants = CALLS[name], []
    for key, change in itertools.product(inputs, (-1, 9)):
        for axis in range(inputs[key].ndim):
            shape = np.add(inputs[key].shape, np.eye(inputs[key].ndim, dtype=int)[axis] * change)
            variants.append((inputs | {key: np.resize(inputs[key], shape)}, types, settings))
    errors = outcomes(name, variants)
    assert sum(error is not None for error in errors) > len(errors) / 3
    assert all(f"kernel {name.split()[0]}: " in error for error in errors if error)
