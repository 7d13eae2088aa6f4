"""Weights that are held as bfloat16, int8 or int4."""

import gguf
import numpy as np
import pytest

from gptmesh.kernels import packing, rounding
from gptmesh.mesh import regions
from gptmesh.mesh.narrow import Packing
from gptmesh.mesh.packed import Packed
from gptmesh.model.weights import whole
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


def through(x, dtype):
    return packing.unpack(packing.pack(x, dtype), *x.shape)


@pytest.mark.parametrize("columns", [1, 2, 31, 32, 67])
def test_int4_stays_near_and_rounding_again_changes_nothing(columns):
    x = matrix(columns, 4000, columns) * np.logspace(-44, 30, 4000, dtype="f")[:, None]
    x[::3] = np.sign(x[::3]) * np.abs(x[::3]) ** np.float32(0.05)  # All of nearly one size.
    x[1::7, 0] *= 100
    rounded = through(x, "int4")
    for start in range(0, columns, 32):
        block = slice(start, start + 32)
        largest = np.abs(x[:, block]).max(1, keepdims=True)
        assert (np.abs(rounded - x)[:, block] <= rounding.INT4_ERROR * largest + 2e-37).all()
    assert through(rounded, "int4").tobytes() == rounded.tobytes()


def test_int4_is_closer_than_q4_0_and_near_the_best_of_all_scales():
    x = np.random.default_rng(0).standard_t(6, (300, 32)).astype("f")
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    theirs = np.square(gguf.dequantize(gguf.quantize(x, q4_0), q4_0) - x).sum()
    steps = np.linspace(4, 12, 200)
    scales = np.abs(x).max(1, keepdims=True) / np.concatenate([steps, -steps])[:, None, None]
    best = np.square(np.rint(x / scales).clip(-8, 7) * scales - x).sum(2).min(0).sum()
    assert np.square(through(x, "int4") - x).sum() < min(0.92 * theirs, 1.04 * best)


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("odd", [np.nan, np.uint32(0x7FFFFFFF).view("f"), np.inf, -np.inf])
def test_a_block_that_is_not_finite_shows_that_in_its_scale(dtype, odd):
    x = matrix(0, 2, 128)
    x[1, 70] = odd
    scales = rounding.to_integers(x, dtype)[1]
    assert np.argwhere(~np.isfinite(scales)).tolist() == [[1, len(scales[1]) // 2]]


@pytest.mark.parametrize("dtype", ["auto", "int8", "int4"])
@pytest.mark.parametrize(
    ("shape", "form"),
    [
        ((150, 70), (1, False)),
        ((150, 5, 7), (2, True)),
        ((130, 3, 20), (1, True)),
        ((3, 70, 19), (1, True, True)),
    ],
)
def test_neither_bands_nor_threads_change_the_packing(dtype, shape, form, monkeypatch):
    x = matrix(0, shape[0], np.prod(shape[1:])).reshape(shape)
    x[:-1] = x[:-1].astype(BFLOAT16)  # Only its last band shows what `auto` must be.
    held = Packing(dtype, *form)
    expected = held.pack(x)
    value = held.unpack(expected, whole(shape))
    monkeypatch.setattr(regions, "BAND_ELEMENTS", 100)
    monkeypatch.setattr(packing, "BAND_ELEMENTS", 100)
    monkeypatch.setattr("gptmesh.mesh.narrow.usable_cores", lambda: 3)
    assert held.pack(x).tobytes() == expected.tobytes()
    bands = held.bands(shape)
    assert len(bands) == 3
    np.testing.assert_array_equal(np.concatenate([held.unpack(expected, b) for b in bands]), value)
    region = tuple(slice(size // 2, size - 1) for size in shape)
    np.testing.assert_array_equal(held.read_rounded(x.__getitem__, region, shape), value[region])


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
        assert held.unpack(held.pack(x), whole(x.shape)).tobytes() == x.tobytes()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "int4"])
@pytest.mark.parametrize("seed", range(8))
def test_products_with_packed_weights_are_those_with_their_rounded_values(seed, dtype):
    rows, (inner, outer) = (1, 1, 2, 5, 16, 24, 25, 101)[seed], sizes(seed, 2, most=1031)
    inner, outer = (inner, outer) if seed else (1, 1)
    held = Packing(dtype, 1, transposed=True)
    data = held.pack(matrix(seed, inner, outer))
    weight = held.unpack(data, whole((inner, outer))).astype(np.float64)
    x, dy = matrix(1, rows, inner), matrix(2, rows, outer)

    def graph(kernels):
        packed = Packed(tf.constant(data), tf.TensorShape(weight.shape), held, kernels)
        added = {"bias": tf.constant(dy[0]), "addend": tf.constant(dy)}
        forward = matmul(kernels, tf.constant(x), packed, **added)
        backward = matmul(kernels, tf.constant(dy), packed, transpose_b=True)
        decoded = matmul(kernels, tf.constant(x), packed, decoding=True, **added)
        return forward, backward, tf.convert_to_tensor(packed), decoded

    # In decoding, activations that meet integer weights are rounded in steps of at most this size.
    steps = np.abs(x).max(1, keepdims=True) / 32767 * (dtype in rounding.INTEGER_TYPES)
    expected = x @ weight + dy[0] + dy
    bound = 2 * steps * np.linalg.norm(weight, axis=0) + 1e-5 * np.abs(expected).max()
    for name, found in run(lambda: {build: graph(load(build)) for build in BUILDS}).items():
        assert_close(found[0], expected, 1e-5, name)
        assert_close(found[1], dy @ weight.T, 1e-5, name)
        assert (np.abs(found[3] - expected) <= bound).all(), name
        np.testing.assert_array_equal(found[2], weight)
