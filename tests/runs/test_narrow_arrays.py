"""Weights are stored no wider than they need to be, and read back bit for bit."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gptmesh
from gptmesh.mesh import regions
from gptmesh.model.weights import weight_specs, whole
from gptmesh.runs.checkpoint import Checkpoint, write_checkpoint
from gptmesh.runs.narrow_arrays import decode, encode
from tests.chat_data import preferences, save_chat_model, write_rows
from tests.helpers import (
    TEXT,
    assert_same_bits,
    on_mesh,
    random_weights,
    small_config,
    stored_arrays,
    train_steps,
)
from tests.model.test_weight_dtype import rounded

pytestmark = pytest.mark.usefixtures("uncompiled")
WIDE = {"n_embd": 96, "n_inner": 200, "n_layer": 1, "attention_types": None, "lora_rank": 2}


def bytes_per_weight(folder):
    count = sum(np.prod(shape) for shape in Checkpoint(str(folder)).shapes.values())
    return sum(path.stat().st_size for path in Path(folder).glob("*.bin")) / count


def saved(folder, arrays, config):
    pieces = [(name, whole(x.shape), x) for name, x in arrays.items()]
    write_checkpoint(str(folder), pieces, step=0, config=config, tokenizer=None, memory={})
    checkpoint = Checkpoint(str(folder))
    return {name: checkpoint.read(name) for name in arrays}


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_every_finite_16_bit_number_takes_two_bytes(dtype, tmp_path):
    with np.errstate(invalid="ignore"):
        values = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    arrays = {"w": values[np.isfinite(values)]}
    assert_same_bits(saved(tmp_path, arrays, small_config()), arrays)
    assert bytes_per_weight(tmp_path) == 2


@pytest.mark.parametrize("odd", [1 + 2**-11, 2**-30 + 2**-40, 2**17 + 2**7, 1e-45])
def test_one_number_that_needs_32_bits_is_not_rounded(odd, tmp_path):
    arrays = {"w": np.array([1, 1, 1, odd], np.float32)}
    assert_same_bits(saved(tmp_path, arrays, small_config()), arrays)


@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
@pytest.mark.parametrize(("dtype", "most"), [("int8", 1.2), ("int4", 0.65)])
def test_integers_are_kept_in_bands_that_cut_their_blocks(
    dtype, most, scale, tmp_path, monkeypatch
):
    monkeypatch.setattr(regions, "BAND_ELEMENTS", 96 * 50)
    config = small_config(**WIDE, weight_dtype=dtype)
    arrays = rounded({k: x * np.float32(scale) for k, x in random_weights(config).items()}, dtype)
    arrays = {k: x + np.float32(0) for k, x in arrays.items() if k == "wte" or "kernel" in k}
    arrays["wte"][3] = 0
    assert_same_bits(saved(tmp_path, arrays, config), arrays)
    assert bytes_per_weight(tmp_path) < most


def test_any_part_of_an_int4_block_is_stored_in_four_bits():
    rng = np.random.default_rng(0)
    scales = rng.normal(size=(1, 5001)).astype(ml_dtypes.bfloat16).astype(np.float32)
    encoding = {"dtype": "int4", "blocks": {"length": 32, "axis": 0, "of": [32]}}
    for count in (1, 2, 3):
        value = rng.integers(-8, 8, (count, 5001)).astype(np.float32) * scales + np.float32(0)
        content, used = encode(value, whole(value.shape), encoding)
        assert used == encoding and len(content) == -(-value.size // 2) + 2 * 5001
        assert decode(content, whole(value.shape), used).tobytes() == value.tobytes()


def test_weights_that_were_not_rounded_are_not_stored_as_int8(tmp_path):
    config = small_config(**WIDE, weight_dtype="int8")
    arrays = random_weights(config)
    arrays["wte"] = np.full_like(arrays["wte"], -0.0)
    assert_same_bits(saved(tmp_path, arrays, config), arrays)


@pytest.mark.parametrize(
    "mesh",
    ["x:1", "x:2 heads:x,vocab:x,intermediate_expanded:x", "x:2,y:2 embd:x,features_per_head:y"],
)
def test_an_int8_base_takes_about_a_byte_a_weight_on_any_mesh(mesh, tmp_path):
    config = small_config(**WIDE, weight_dtype="int8", **on_mesh(mesh))
    arrays = random_weights(config)
    stored = train_steps(config, 1, arrays, model_path=tmp_path).arrays
    expected = rounded(arrays, "int8")
    for name, spec in weight_specs(config).items():
        assert spec.trainable or np.array_equal(stored[name], expected[name])
    assert bytes_per_weight(tmp_path / "frozen-base/weights") < 1.3


def narrow_source(folder):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(save_chat_model(folder))
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("weight_dtype", "most"), [("auto", 2), ("int8", 1.2)])
def test_a_run_on_a_narrow_base_resumes_bit_for_bit(weight_dtype, most, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    keys = {"init_from": narrow_source(tmp_path / "source"), "weight_dtype": weight_dtype}
    keys |= {"lora_rank": 2, "n_ctx": 16, "eval_steps": 0, "lr_decay_end": 9}
    for name, stops in (("whole", [2]), ("broken", [1, 2])):
        for steps in stops:
            run = tmp_path / name
            gptmesh.train(
                "finetune", tmp_path / "text.txt", model_path=run, train_steps=steps, **keys
            )
    assert_same_bits(stored_arrays(tmp_path / "whole"), stored_arrays(run))
    assert bytes_per_weight(run / "frozen-base/weights") <= most
    assert "base" in json.loads((run / "checkpoints/step-2/manifest.json").read_text())


@pytest.mark.slow
def test_a_kept_reference_is_as_narrow_as_its_source(tmp_path):
    data = write_rows(tmp_path / "pairs.jsonl", preferences(8))
    keys = {"init_from": narrow_source(tmp_path / "source"), "model_path": tmp_path / "run"}
    keys |= {"lora_rank": 0, "n_ctx": 128, "train_steps": 1, "train_batch_size": 2, "eval_steps": 0}
    gptmesh.train("dpo", data, **keys)
    assert bytes_per_weight(tmp_path / "run/reference/step-0") == 2
