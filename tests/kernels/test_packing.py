"""Weights that are held as bfloat16 or int8."""

import numpy as np
import pytest

from gptmesh.kernels import packing, rounding
from gptmesh.mesh.packed import Packed, Packing
from gptmesh.ops.matmul import matmul
from gptmesh.runtime import tf
from tests.kernels.harness import BFLOAT16, BUILDS, assert_close, load, run, sizes


def matrix(seed, rows, columns):
    random = np.random.default_rng(seed)
    return (random.normal(size=(rows, columns)) * 10 ** random.uniform(-2, 0, columns)).astype("f")


@pytest.mark.parametrize("columns", [1, 63, 64, 131])
def test_int8_is_within_half_a_step_and_rounding_again_changes_nothing(columns):
    x = matrix(columns, 2000, columns) * np.logspace(-44, 30, 2000, dtype="f")[:, None]
    packed = packing.pack(x, "int8")
    rounded = packing.unpack(packed, *x.shape)
    for start in range(0, columns, 64):
        block = slice(start, start + 64)
        step = np.abs(x[:, block]).max(1, keepdims=True).astype(np.float64) / 127
        assert (np.abs(rounded - x)[:, block] <= 0.5001 * step + 2e-36).all()
    assert packed.shape == (125, -(-columns // 64), 1088)
    assert packing.pack(rounded, "int8").tobytes() == packed.tobytes()


@pytest.mark.parametrize(("dtype", "bits"), [("bfloat16", 16), ("int8", 8), ("int4", 4)])
def test_each_value_lies_where_the_layout_says(dtype, bits):
    x = matrix(0, 19, 70)
    packed = packing.pack(x, dtype)
    if dtype == "bfloat16":
        values, start = x.astype(BFLOAT16).view(np.int16).reshape(19, -1, 2), 0
        expected = x.astype(BFLOAT16).astype("f")
    else:
        values, scales = rounding.to_integers(x, dtype)
        start, scale_type = (64, "f") if dtype == "int8" else (32, BFLOAT16)
        stored = packed[..., :start].copy().view(scale_type).swapaxes(1, 2).reshape(32, -1)
        np.testing.assert_array_equal(stored.astype("f"), np.pad(scales, [(0, 13), (0, 0)]))
        expected = (values * scales[..., None]).reshape(19, -1)[:, :70]
    words = packed[..., start:].copy().view("<u2").reshape(2, packed.shape[1], -1, 16, 2)
    for (row, unit, column), value in np.ndenumerate(values):
        group, (field, word) = column // (32 // bits), divmod(column % (32 // bits), 2)
        found = int(words[row // 16, unit, group, row % 16, word]) >> (field * bits)
        assert (found - int(value)) % 2**bits == 0
    np.testing.assert_array_equal(packing.unpack(packed, 19, 70), expected)


def test_auto_is_the_narrowest_type_that_loses_nothing():
    narrow = matrix(0, 9, 7).astype(BFLOAT16).astype(np.float32)
    wide = narrow.copy()
    wide[4, 5] = np.nextafter(wide[4, 5], np.float32(9))
    held = Packing("auto", 1, transposed=True)
    for x, n_bytes in ((narrow, 2), (wide, 4)):
        assert held.pack(x).shape == (1, 5, 32 * n_bytes)
        assert held.unpack(held.pack(x), x.shape).tobytes() == x.tobytes()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("seed", range(8))
def test_products_with_packed_weights_are_those_with_their_rounded_values(seed, dtype):
    rows, (inner, outer) = (1, 1, 2, 5, 16, 24, 25, 101)[seed], sizes(seed, 2, most=1031)
    inner, outer = (inner, outer) if seed else (1, 1)
    held = Packing(dtype, 1, transposed=True)
    data = held.pack(matrix(seed, inner, outer))
    weight = held.unpack(data, (inner, outer)).astype(np.float64)
    x, dy = matrix(1, rows, inner), matrix(2, rows, outer)

    def graph(kernels):
        packed = Packed(tf.constant(data), tf.TensorShape(weight.shape), held, kernels)
        added = {"bias": tf.constant(dy[0]), "addend": tf.constant(dy)}
        forward = matmul(kernels, tf.constant(x), packed, **added)
        backward = matmul(kernels, tf.constant(dy), packed, transpose_b=True)
        return forward, backward, tf.convert_to_tensor(packed)

    for name, found in run(lambda: {build: graph(load(build)) for build in BUILDS}).items():
        assert_close(found[0], x @ weight + dy[0] + dy, 1e-5, name)
        assert_close(found[1], dy @ weight.T, 1e-5, name)
        np.testing.assert_array_equal(found[2], weight)
