"""A small use of each fused operation. Sizes are odd, so that vectors and tiles have remainders."""

import functools
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from gptmesh import ops
from gptmesh.doctor.rigs import Rig
from gptmesh.kernels.operation import ACTIVATIONS, Kernels
from gptmesh.mesh.dimensions import indices
from gptmesh.mesh.fused import Fused, Native, Output
from gptmesh.mesh.program import Program, slices_of
from gptmesh.mesh.random import Dropout, Noise
from gptmesh.mesh.shim import mtf, tf
from gptmesh.sampling.filters import sample
from gptmesh.sampling.options import OPTION_TYPES, SampledIds, SamplingOptions

_SIZES = {
    **{"batch": 2, "sequence": 150, "embd": 72, "hidden": 83, "vocab": 301, "cached": 37},
    **{"heads": 4, "kv_heads": 2, "features": 32, "experts": 3, "all_experts": 3, "one": 1},
    **{"taps": 4, "key_features": 21},
}
_ROWS, _TOKEN = "batch sequence", "batch sequence=one"
_HEAD = ops.Head(_SIZES["vocab"] - 2)  # The last ids only pad the vocabulary.


class Inputs:
    """Makes the same tensors each time. The dimension "heads=n" is "heads", with the size of "n".

    All values are rounded to `precision`, and activations are held in `dtype`. They are no
    constants, from which a compiler could work the results out on the processor.
    """

    def __init__(self, rig: Rig, program: Program, precision: str, dtype: tf.DType) -> None:
        self.dtype, self.mesh = dtype, program.mesh
        self.trained: dict[str, mtf.Tensor] = {}
        self._rig, self._program, self._random = rig, program, np.random.default_rng(0)
        self._rounding = ml_dtypes.bfloat16 if precision == "bfloat16" else np.float32

    def normal(
        self, dims: str | Sequence[mtf.Dimension], dtype: tf.DType = tf.float32, std: float = 1.0
    ) -> mtf.Tensor:
        shape = _shape(dims) if isinstance(dims, str) else mtf.Shape(dims)
        values = self._random.normal(0, std, shape.to_integer_list).astype(self._rounding)
        return self._take(values.astype(dtype.as_numpy_dtype), shape)

    def weight(self, name: str, dims: str, std: float = 1.0) -> mtf.Tensor:
        """A float32 input whose gradient is compared."""
        return self.trained.setdefault(name, self.normal(dims, std=std))

    def activation(self, name: str, dims: str) -> mtf.Tensor:
        return self.trained.setdefault(name, self.normal(dims, self.dtype))

    def integers(self, dims: str, low: int, high: int) -> mtf.Tensor:
        values = self._random.integers(low, high, _shape(dims).to_integer_list, np.int32)
        return self._take(values, _shape(dims))

    def dropout(self) -> Dropout:
        return Dropout(Noise(self.integers("", 0, 2**30), {}), ["dropout"], 0.2)

    def heads(self, rows: str = _ROWS) -> list[mtf.Tensor]:
        """Queries, keys and values, for GQA."""
        counts = {"q": "heads", "k": "kv_heads", "v": "kv_heads"}
        return [self.activation(x, f"{rows} heads={n} features") for x, n in counts.items()]

    def output_layer(self) -> list[mtf.Tensor]:
        """The last states and the table."""
        return [self.normal(f"{_ROWS} embd", self.dtype), self.normal("vocab embd", std=0.2)]

    def labels(self) -> mtf.Tensor:
        return self.integers(_ROWS, -1, 30)

    def _take(self, values: np.ndarray, shape: mtf.Shape) -> mtf.Tensor:
        return self._program.take(self._rig.hold(lambda _: values), shape.dims)


def _shape(dims: str) -> mtf.Shape:
    words = [word.split("=") for word in dims.split()]
    return mtf.Shape([(word[0], _SIZES[word[-1]]) for word in words])


# Gives its results. The first is differentiated, if it depends on trained inputs.
Case = Callable[[Inputs], Sequence[mtf.Tensor]]


def build_case(case: Case, rig: Rig, precision: str, dtype: tf.DType) -> dict[str, tf.Tensor]:
    """Its results and gradients on a mesh that splits nothing, by name."""
    program = Program(rig.mesh)
    make = Inputs(rig, program, precision, dtype)
    first, *others = case(make)
    results = {"the result": first} | {f"result {n}": x for n, x in enumerate(others, 2)}
    if make.trained:
        upstream = make.normal(first.shape.dims, first.dtype)
        gradients = mtf.gradients([first], list(make.trained.values()), [upstream])
        results |= zip((f"the gradient of {name}" for name in make.trained), gradients, strict=True)
    lowering = program.lower(kept=list(results.values()))
    return {name: slices_of(lowering, x)[0] for name, x in results.items()}


def _matmul(make: Inputs) -> list[mtf.Tensor]:
    x, weight = make.activation("x", f"{_ROWS} embd"), make.weight("weight", "embd hidden", 0.1)
    y = ops.add_bias(ops.dense(x, weight), [make.weight("bias", "hidden")])
    return [make.weight("residual", f"{_ROWS} hidden") + y]


def _decoding_matmuls(make: Inputs) -> list[mtf.Tensor]:
    x = make.normal(f"{_TOKEN} embd", make.dtype)
    return [ops.dense(x, make.normal("embd hidden")), ops.project(x, make.normal("vocab embd"))]


def _norm(make: Inputs, centred: bool) -> list[mtf.Tensor]:
    x, gain = make.weight("x", f"{_ROWS} embd"), make.weight("gain", "embd")
    bias = [make.weight("bias", "embd")] if centred else []
    return [ops.norm(x, gain, bias, centred=centred, epsilon=1e-5, dtype=make.dtype)]


def _activation(make: Inputs, name: str) -> list[mtf.Tensor]:
    x, bias = make.activation("x", f"{_ROWS} hidden"), make.weight("bias", "hidden")
    return [ops.activate(x, [bias], ops.activation(name))]


def _gate(make: Inputs) -> list[mtf.Tensor]:
    x, gates = (make.activation(name, f"{_ROWS} hidden") for name in ("x", "gates"))
    return [ops.gate(x, gates, [], ops.activation("silu"))]


def _rope(make: Inputs) -> list[mtf.Tensor]:
    angles = ops.angles(make.integers(_ROWS, 0, 50), tuple(0.5**n for n in range(12)), 1.0)
    return [ops.rotate(make.activation("x", f"{_ROWS} heads features"), angles)]


def _attend(make: Inputs, heads: Sequence[mtf.Tensor] = (), masked: bool = False) -> ops.Attended:
    q, k, v = heads or make.heads()
    return ops.attention(
        *(q, k, v, indices(make.mesh, q.shape[1])),
        documents=ops.number_documents(make.integers(_ROWS, 0, 40), 0) if masked else None,
        window=45 if masked else None,
        causal=True,
        scale=0.2,
        dropout=make.dropout() if masked else Dropout(),
    )


def _shared_prefixes(make: Inputs) -> ops.Attended:
    q, k, v = make.heads()
    documents = ops.number_documents(make.integers(_ROWS, 0, 20), 0)
    return ops.attention(
        *(q, k, v, indices(make.mesh, q.shape[1])),
        documents=documents,
        last_readers=documents + make.integers(_ROWS, 0, 3),
        window=None,
        causal=True,
        scale=0.2,
        dropout=Dropout(),
    )


def _learned_keys(make: Inputs) -> list[mtf.Tensor]:
    heads = make.heads()
    k, v = (make.weight(f"learned {x}", "heads=kv_heads cached features") for x in "kv")
    return [ops.attend_to_learned_keys(_attend(make, heads), heads[0], k, v, 0.2, Dropout())]


def _cached_attention(make: Inputs) -> list[mtf.Tensor]:
    heads, positions = make.heads(_TOKEN), make.integers(_TOKEN, 9, _SIZES["cached"])
    make.trained.clear()  # Decoding has no gradients.
    cache = [make.normal("batch heads=kv_heads cached features", make.dtype) for _ in "kv"]
    attended, cache = ops.cached_attention(heads, cache, positions, 20, 0.2)
    return [*attended, *cache]


def _extent(make: Inputs, stage: str) -> dict[str, mtf.Tensor]:
    make.trained.clear()  # Decoding has no gradients.
    if stage == "step":
        return {"positions": make.integers(_TOKEN, 0, 3)}
    return {"lengths": make.integers("batch", 1, _SIZES["sequence"])}


def _convolution(make: Inputs, stage: str, gated: bool) -> Sequence[mtf.Tensor]:
    rows, names = _TOKEN if stage == "step" else _ROWS, ("x", "pre", "post") if gated else ("x",)
    inputs = {name: make.activation(name, f"{rows} hidden") for name in names}
    weights = {"taps": make.weight("taps", "taps hidden"), "bias": make.weight("bias", "hidden")}
    if stage == "training":
        documents = ops.number_documents(make.integers(_ROWS, 0, 40), 0)
        return [ops.convolve(inputs, weights, documents, silu=not gated, trainable=True)]
    state = make.normal("batch taps hidden")
    return ops.convolve_from(state, inputs, weights, silu=not gated, **_extent(make, stage))


def _delta_rule(make: Inputs, stage: str) -> Sequence[mtf.Tensor]:
    rows = _TOKEN if stage == "step" else _ROWS
    parts = {"qk": "heads=kv_heads key_features", "vz": "heads features", "ab": "heads"}
    x = ops.DeltaHeads(
        *(make.activation(n, f"{rows} {parts[pair]}") for pair in parts for n in pair)
    )
    # A slow decay, so that the state matters from one chunk to the next.
    dt_bias = make.weight("dt_bias", "heads") - 4.0
    weights = ops.DeltaWeights(
        make.weight("a_log", "heads"), dt_bias, make.weight("gain", "features")
    )
    if stage == "training":
        documents = ops.number_documents(make.integers(_ROWS, 0, 90), 0)
        return [ops.delta_rule(x, weights, documents, epsilon=1e-3, trainable=True)]
    state = make.normal("batch heads key_features features")
    return ops.delta_rule_from(state, x, weights, epsilon=1e-3, **_extent(make, stage))


def _experts(make: Inputs) -> list[mtf.Tensor]:
    gates = ops.route(make.weight("logits", f"{_ROWS} all_experts"), make.normal(""), 2, True)
    up, down = "experts embd hidden", "experts hidden embd"
    stacks = [make.weight(*x, 0.1) for x in (("up", up), ("gate", up), ("down", down))]
    x = make.activation("x", f"{_ROWS} embd")
    return [ops.experts(x, gates, stacks, ops.activation("silu"))]


def _loss(
    make: Inputs, criterion: ops.CrossEntropy | ops.Entmax, trained: tuple[int, ...] | None = None
) -> list[mtf.Tensor]:
    hidden, table = make.output_layer()
    loss = ops.training_loss(hidden, table, make.labels(), make.normal(""), criterion, trained)
    return [x for x in loss if x is not None]


def _distillation(make: Inputs, rule: ops.Distilling | ops.ReverseKL) -> list[mtf.Tensor]:
    student, teacher = make.output_layer(), make.output_layer()
    labels, weight = make.labels(), make.normal("")
    return list(ops.distillation_loss(student, teacher, labels, weight, rule, None))


def _scores(make: Inputs) -> list[mtf.Tensor]:
    hidden, table = make.output_layer()
    scores = ops.token_scores(hidden, table, make.labels(), _HEAD)
    return [scores.nll, scores.mean_logit]  # Rounding may rightly change which id is the top one.


def _sample(kernels: Kernels | None, *inputs: tf.Tensor) -> list[tf.Tensor]:
    logits, seen, n_sampled, numbers = inputs
    chosen = SamplingOptions(temperature=0.8, top_k=40, top_p=0.9, repetition_penalty=1.3)
    options = {name: tf.constant(getattr(chosen, name), x) for name, x in OPTION_TYPES.items()}
    ids = SampledIds(_HEAD.n_vocab, entmax=False, start=0, eos=())
    return sample(kernels, logits, seen, n_sampled, numbers, options, _HEAD, ids, tf.constant(True))


def _sampling(make: Inputs) -> list[mtf.Tensor]:
    logits = make.normal(f"{_TOKEN} vocab")
    counts = [
        make.integers(dims, 0, _SIZES["vocab"]) for dims in ("batch cached", "batch", "batch")
    ]
    results = [Output(logits.shape[:1], dtype) for dtype in (tf.int32, tf.float32, tf.float32)]
    plain = functools.partial(_sample, None)
    return Fused(plain, [logits, *counts], results, native=Native(_sample), name="sample").outputs


CASES: dict[str, Case] = {
    "matmul": _matmul,
    "matmuls in decoding": _decoding_matmuls,
    "layer norm": functools.partial(_norm, centred=True),
    "RMSNorm": functools.partial(_norm, centred=False),
    **{name: functools.partial(_activation, name=name) for name in ACTIVATIONS},
    "SwiGLU": _gate,
    "ReZero": lambda make: [ops.amplify(make.weight("x", "batch embd"), make.weight("gain", ""))],
    "embedding": lambda make: [
        ops.lookup(make.weight("table", "vocab embd"), make.integers(_ROWS, 0, 99))
    ],
    "dropout": lambda make: [ops.drop(make.weight("x", f"{_ROWS} embd"), make.dropout())],
    "RoPE": _rope,
    "attention": _attend,
    "attention with a window, documents and dropout": functools.partial(_attend, masked=True),
    "attention to shared prefixes": _shared_prefixes,
    "attention to learned keys": _learned_keys,
    "attention to a KV cache": _cached_attention,
    "convolution": functools.partial(_convolution, stage="training", gated=False),
    "gated convolution": functools.partial(_convolution, stage="training", gated=True),
    "convolution in a prefill": functools.partial(_convolution, stage="prefill", gated=True),
    "convolution in decoding": functools.partial(_convolution, stage="step", gated=False),
    "delta rule": functools.partial(_delta_rule, stage="training"),
    "delta rule in a prefill": functools.partial(_delta_rule, stage="prefill"),
    "delta rule in decoding": functools.partial(_delta_rule, stage="step"),
    "mixture of experts": _experts,
    "cross-entropy": functools.partial(_loss, criterion=ops.CrossEntropy(_HEAD, 0.01)),
    "cross-entropy with a frozen table": functools.partial(
        _loss, criterion=ops.CrossEntropy(_HEAD), trained=()
    ),
    "entmax loss": functools.partial(_loss, criterion=ops.Entmax(_HEAD)),
    "distillation loss": functools.partial(
        _distillation, rule=ops.Distilling(_HEAD, _HEAD, 2.0, 0.5)
    ),
    "reverse KL": functools.partial(_distillation, rule=ops.ReverseKL(_HEAD, _HEAD)),
    "token scores": _scores,
    "sampling": _sampling,
}
