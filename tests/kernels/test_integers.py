"""Matmuls in 16-bit integers: near float64, with no overflow, and hiding nothing."""

import itertools

import numpy as np
import pytest

from gptmesh.kernels import library
from gptmesh.mesh.packed import Packed, Packing
from gptmesh.model.weights import whole
from gptmesh.ops.matmul import matmul
from gptmesh.runtime import tf
from tests.kernels.harness import BUILDS, load, run, sizes

SIDES = list(itertools.product([False, True], repeat=2))


def products(a, b, int16=True, **added):
    """Of each build and each way to store the two sides. None may depend on its threads."""

    def graph(name, threads, transpose_a, transpose_b):
        left, right = tf.constant(a.T if transpose_a else a), tf.constant(b.T if transpose_b else b)
        extras = {key: tf.constant(x) for key, x in added.items()}
        kernels = load(name, threads, int16=int16)
        return matmul(
            kernels, left, right, transpose_a=transpose_a, transpose_b=transpose_b, **extras
        )

    ways = list(itertools.product(BUILDS, SIDES))
    found = run(lambda: [[graph(name, n, *sides) for n in (1, 3)] for name, sides in ways])
    for alone, shared in found:
        np.testing.assert_array_equal(alone, shared)
    return [alone for alone, _ in found]


def lengths(a, b):
    """For each result, the product of the lengths of its row and its column."""
    return np.outer(np.linalg.norm(a.astype("d"), axis=1), np.linalg.norm(b.astype("d"), axis=0))


def assert_near(found, a, b, extra=0.0):
    # Rounding errs by at most 1/92,600 of a length in each element, and those errors rarely align.
    error = np.abs(found - (a.astype("d") @ b.astype("d") + extra))
    assert (error <= 6e-5 * lengths(a, b) + 1e-6 * np.abs(extra)).all()


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1),
        (3079, 400, 17),
        (1100, 1600, 35),
        (35, 2200, 71),
        *(sizes(n, 3, 1031) for n in range(6)),
    ],
)
@pytest.mark.parametrize("int16", [True, False])
def test_products_are_near_float64_at_any_scale_of_rows_and_columns(shape, int16):
    (rows, depth, columns), random = shape, np.random.default_rng(shape)
    a = (random.normal(size=(rows, depth)) * 10 ** random.uniform(-4, 4, (rows, 1))).astype("f")
    b = (random.normal(size=(depth, columns)) * 10 ** random.uniform(-4, 4, columns)).astype("f")
    bias, addend = random.random(columns, "f"), random.random((rows, columns), "f")
    for found in products(a, b, int16, bias=bias, addend=addend):
        assert_near(found, a, b, bias.astype("d") + addend)


@pytest.mark.parametrize("size", [1e-30, 1e-20, 1, 1e18, 1e28])
def test_no_sum_overflows(size):
    """Equal vectors have the largest product that their lengths allow."""
    random = np.random.default_rng(0)
    few = np.arange(384) < np.array([1, 2, 3, 4, 50, 384])[:, None]
    x = np.concatenate([few, random.choice([-1, 1], (3, 384)), random.normal(size=(3, 384))])
    a, b = (x * size).astype("f"), np.concatenate([x, -x]).T.astype("f")
    exact = a.astype("d") @ b
    for found in products(a, b):
        assert (np.abs(found - exact) <= 5e-4 * lengths(a, b)).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_spoils_its_row_or_column_and_no_other(value):
    a, b = np.ones((13, 500), "f"), np.ones((500, 35), "f")
    a[5], b[:, 9] = 0, 0
    a[2, 499] = a[12, 0] = b[7, 34] = b[400, 1] = value
    spoiled = np.isin(range(13), [2, 12])[:, None] | np.isin(range(35), [1, 34])
    for found in products(a, b):
        np.testing.assert_array_equal(~np.isfinite(found), spoiled)
        assert not found[5, 2:34].any()
    for dtype in ("int8", "int4"):
        for found in packed_products(a, np.ones_like(b), dtype, decoding=True)[1]:
            assert np.isin(range(13), [2, 12]).tolist() == (~np.isfinite(found)).all(1).tolist()


def packed_products(a, b, dtype, backward=False, decoding=False, int16=True):
    """The rounded `b`, and each build's product. With `backward`, `b` is packed transposed."""
    held, weight = Packing(dtype, 1, transposed=True), b.T if backward else b
    data = held.pack(weight)

    def graph(kernels):
        packed = Packed(tf.constant(data), tf.TensorShape(weight.shape), held, kernels)
        return matmul(kernels, tf.constant(a), packed, transpose_b=backward, decoding=decoding)

    rounded = held.unpack(data, whole(weight.shape))
    found = run(lambda: [graph(load(name, int16=int16)) for name in BUILDS])
    return rounded.T if backward else rounded, found


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "int4"])
@pytest.mark.parametrize("backward", [False, True])
def test_packed_weights_multiply_in_integers_too(dtype, backward):
    random = np.random.default_rng(0)
    a, b = random.standard_normal((47, 401), "f"), random.standard_normal((401, 131), "f")
    rounded, products = packed_products(a, b, dtype, backward)
    for found in products:
        assert_near(found, a, rounded)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "int4"])
@pytest.mark.parametrize("int16", [True, False])
def test_a_decoded_row_has_the_same_bits_in_any_batch(dtype, int16):
    random = np.random.default_rng(0)
    a, b = random.standard_normal((47, 401), "f"), random.standard_normal((401, 37), "f")
    a[:, 5] = 1e4
    (rounded, together), (_, alone) = (
        packed_products(x, b, dtype, decoding=True, int16=int16) for x in (a, a[3:4])
    )
    for many, one in zip(together, alone, strict=True):
        assert_near(many, a, rounded)
        np.testing.assert_array_equal(many[3:4], one)


def test_vnni_changes_no_bit():
    builds = [
        library.open_library(name) for name in BUILDS if name.startswith("avx")
    ]  # Others have none.
    random = np.random.default_rng(0)
    a, b = random.standard_normal((47, 401), "f"), random.standard_normal((401, 131), "f")

    def results():
        found = products(a, b)
        for dtype, rows in itertools.product(["int8", "int4"], [a, a[:1]]):
            found += packed_products(rows, b, dtype, decoding=True)[1]
        return [x.tobytes() for x in found]

    usual = results()
    try:
        for build in builds:
            build.gptmesh_allow_vnni(False)
        assert results() == usual
    finally:
        for build in builds:
            build.gptmesh_allow_vnni(True)
