"""What rounded weights cost in perplexity: `python -m benchmarks.quantization TEXT_FILE`."""

import argparse
import contextlib
import dataclasses
from collections.abc import Sequence

import gguf
import numpy as np

from benchmarks.contender import SMOLLM
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.errors import InputError
from gptmesh.language_model import LanguageModel
from gptmesh.model.weights import LazyWeights, packing_of, weight_specs
from gptmesh.runs.checkpoint import Snapshot
from gptmesh.runs.sources import StoredModel, open_model

Q4_0 = "Q4_0"
ROUNDINGS = ("auto", "int8", "int4", Q4_0)


def as_q4_0(model: StoredModel) -> StoredModel:
    """With the weights that llama-quantize gives, where it makes the token table Q8_0."""
    weights, specs = model.snapshot.weights, weight_specs(model.config)
    # Otherwise the output table is Q6_K, which `gguf` cannot write, or the input table is Q4_0.
    if model.config.n_embd % 256 == 0 or "head" in specs:
        raise InputError(
            f"{Q4_0} gives llama-quantize's weights only for a tied token table whose width is no "
            "multiple of 256. Leave it out of --roundings."
        )

    def load(name: str) -> np.ndarray:
        value, packing = weights.read(name), packing_of(model.config, specs[name], frozen=True)
        if packing is None:
            return value
        kind = gguf.GGMLQuantizationType[Q4_0 if packing.transposed else "Q8_0"]
        blocks = gguf.quantize(np.ascontiguousarray(packing.as_matrix(value)), kind)
        return packing.from_matrix(gguf.dequantize(blocks, kind), value.shape)

    return dataclasses.replace(model, snapshot=Snapshot(LazyWeights(weights.shapes, load)))


def perplexity(name: str, text: str, rounding: str, n_ctx: int) -> float:
    # One window at a time keeps the memory small.
    keys = [f"n_ctx={n_ctx}", "eval_batch_size=1"]
    keys += [] if rounding == Q4_0 else [f"weight_dtype={rounding}"]
    stored = open_model(name, keys, job=ONE_PROCESS)
    model = LanguageModel.of(as_q4_0(stored) if rounding == Q4_0 else stored, ONE_PROCESS)
    with contextlib.closing(model):
        return model.score(text)["perplexity"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantization", description=__doc__)
    parser.add_argument("file", metavar="TEXT_FILE")
    parser.add_argument("--model", default=SMOLLM, help=f"default: {SMOLLM}")
    parser.add_argument("--characters", type=int, default=20_000, help="default: the first 20,000")
    parser.add_argument("--context", type=int, default=512, help="in tokens (default: 512)")
    parser.add_argument(
        "--roundings", nargs="+", choices=ROUNDINGS, default=ROUNDINGS, help="default: all"
    )
    args = parser.parse_args(argv)
    try:
        with open(args.file, encoding="utf-8") as file:
            text = file.read(max(0, args.characters))
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"{args.file}: {error}")
    if not text:
        parser.error("nothing to score: give a file with text, and a character or more")
    print(f"Perplexity of {args.model} on {len(text):,} characters, at context {args.context:,}")
    for rounding in args.roundings:
        try:
            found = perplexity(args.model, text, rounding, args.context)
        except InputError as error:
            parser.error(str(error))
        print(f"{rounding:>6} {found:.4f}", flush=True)


if __name__ == "__main__":
    main()
