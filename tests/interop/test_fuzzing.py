"""Damaged model files. Only our own error may come out, and what is accepted is read right."""

import dataclasses
import json
import math
import pathlib
import random
import struct

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import transformers

from gptmesh.config import Config, read_json_object
from gptmesh.errors import InputError
from gptmesh.families import families
from gptmesh.families.conversions import ACTIVATIONS
from gptmesh.interop import hf_folder
from gptmesh.interop.hf_config import from_hf_config
from gptmesh.interop.hf_tensors import HfTensor, Part
from gptmesh.interop.safetensors_files import MAX_INDEX_BYTES, TensorFiles, shard_names
from tests.interop.tiny_models import refusal, their_model

COUNTS = pytest.mark.parametrize("count", [200, pytest.param(10_000, marks=pytest.mark.release)])
EPSILONS = ("layer_norm_epsilon", "rms_norm_eps")
ODD_VALUES = [
    *(None, True, False, 0, 1, 2, 4, 8, -1, 2**31, 2**64, 10**400, 0.5, 2.0, 1e-300),
    *(math.nan, math.inf, "", "2", "false", "relu", "default", "linear", "\x1b[2J", "\ud800"),
    *([], [2], [[]], [0, 8], {}, {"rope_theta": 7}, {"type": "yarn"}, {"no_bias": 1}),
    *([[["local"], 2]], [[["linear"], 2]], [[["global"], "2"]], ["local", "local"]),
]


def damaged(content, rng):
    """Cut off, or with a few bytes changed, added or taken out."""
    if rng.random() < 0.3:
        return content[: rng.randrange(len(content))]
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(content) or 1)
        new = rng.choice([b"", rng.randbytes(1), bytes([rng.choice(b'0123456789"{}[],:/\\.')])])
        content = content[:at] + new + content[at + rng.choice([0, 1, 1, 1]) :]
    return content


def accepted(count, path, make, read):
    """The content and the result of each input that is not refused. Both outcomes must occur."""
    n_refused = 0
    for seed in range(count):
        content = make(random.Random(seed))
        path.write_bytes(content)
        try:
            result = read(str(path))
        except InputError as error:
            assert str(error).startswith(str(path)) and str(error).isprintable(), content
            n_refused += 1
        else:
            yield content, result
    assert count / 20 < n_refused < count * 19 / 20


def without_idle_settings(fields):
    """transformers also checks the type of a setting that is off, or that its model never reads."""
    switches = ("add_cross_attention", "scale_attn_by_inverse_layer_idx", "use_sliding_window")
    optional = (*switches, "head_dim", "attention_layers", "rope_scaling")
    idle = {key for key in optional if not fields.get(key)}
    if fields["model_type"] in ("gpt2", "gpt_neo"):
        idle |= {"rope_scaling", "rope_theta"}
    elif fields["model_type"] == "qwen3":
        idle |= {"sliding_window"}
    epsilons = {key: float(value) for key, value in fields.items() if key in EPSILONS}
    return {key: value for key, value in (fields | epsilons).items() if key not in idle}


def assert_transformers_reads_the_same(fields, config):
    theirs = transformers.AutoConfig.for_model(**without_idle_settings(fields))
    family = theirs.model_type
    assert (config.n_layer, config.n_head, config.n_embd, config.n_ctx, config.n_vocab) == (
        *(theirs.num_hidden_layers, theirs.num_attention_heads, theirs.hidden_size),
        *(theirs.max_position_embeddings, theirs.vocab_size),
    )
    assert config.no_weight_tie != theirs.tie_word_embeddings and getattr(theirs, "is_causal", True)
    inner = theirs.n_inner if family == "gpt2" else theirs.intermediate_size
    assert config.mlp_width == (inner or 4 * theirs.hidden_size)
    if family in ("gpt2", "gpt_neo"):
        assert theirs.activation_function in ACTIVATIONS[config.activation_function]
        assert config.norm_epsilon == theirs.layer_norm_epsilon
        layers = theirs.attention_layers if family == "gpt_neo" else ["global"] * config.n_layer
        assert list(config.layer_attention) == layers
        assert family == "gpt2" or config.local_attention_radius == theirs.window_size
        assert family == "gpt_neo" or config.scale_attention == theirs.scale_attn_weights
        return
    assert theirs.hidden_act in ACTIVATIONS[config.activation_function]
    assert (config.kv_heads, config.head_width) == (theirs.num_key_value_heads, theirs.head_dim)
    assert config.norm_epsilon == theirs.rms_norm_eps
    assert config.rotary_base == theirs.rope_parameters["rope_theta"]
    assert theirs.rope_parameters["rope_type"] == "default"
    assert config.qkv_bias == theirs.attention_bias


@COUNTS
def test_a_damaged_config_is_refused_or_read_as_transformers_reads_it(count, tmp_path):
    unread = ("summary", "drop", "token_id", "initializer", "cache", "version", "dtype", "pretrain")
    originals = [
        {
            key: value
            for key, value in json.loads(their_model(name).config.to_json_string()).items()
            if not any(word in key for word in (*unread, "reorder", "max_window"))
        }
        for name in ("gpt2", "gpt_neo", "llama", "qwen3")
    ]
    extra = ["rope_scaling", "rope_theta", "sliding_window", "head_dim", "hidden_size", "is_causal"]

    def make(rng):
        fields = dict(rng.choice(originals))
        if rng.random() < 0.2:
            return damaged(json.dumps(fields).encode(), rng)
        for key in rng.sample([*fields, *extra], rng.randint(1, 2)):
            fields[key] = rng.choice(ODD_VALUES)
            if rng.random() < 0.2:
                del fields[key]
        return json.dumps(fields).encode()

    def read(path):
        fields = read_json_object(path)
        return fields, from_hf_config(fields, path)[1]

    for _, (fields, config) in accepted(count, tmp_path / "config.json", make, read):
        assert_transformers_reads_the_same(fields, config)


@COUNTS
def test_a_damaged_index_is_refused_or_names_only_files_in_its_folder(count, tmp_path):
    pieces = ["a", "..", ".", "/", "\\", "C:", "~", "\0", "\n", " ", "é", str(tmp_path), "gs://"]
    index = {"metadata": {}, "weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}

    def make(rng):
        name = "".join(rng.choices(pieces, k=rng.randint(0, 3))) + ".safetensors"
        odd = rng.choice(ODD_VALUES)
        changed = [odd, {"weight_map": odd}, {"weight_map": {"a": odd}}]
        changed += [{"weight_map": {"a": "one.safetensors", "b": name}}] * 3
        content = json.dumps(rng.choice([*changed, index, index])).encode()
        return damaged(content, rng) if rng.random() < 0.4 else content

    for content, names in accepted(count, tmp_path / "index.json", make, shard_names):
        assert set(names) == set(json.loads(content)["weight_map"].values())
        for name in names:
            assert (tmp_path / name).resolve().parent == tmp_path.resolve()
            assert pathlib.PureWindowsPath(name).name == name


def test_an_index_past_the_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "index.json", "wb") as file:
        file.truncate(MAX_INDEX_BYTES + 1)
    assert "too large" in refusal(shard_names, str(tmp_path / "index.json"))


@COUNTS
def test_a_damaged_weights_file_is_refused_or_gives_what_its_bytes_say(
    count, tmp_path, monkeypatch
):
    arrays = {"wte": np.arange(6, dtype="f4").reshape(3, 2), "g": np.arange(4, dtype="f2")}
    arrays["lm_head.weight"] = arrays["wte"]
    tensors = {name: HfTensor((Part(name, arrays[name].shape),)) for name in ("wte", "g")}
    monkeypatch.setattr(hf_folder, "hf_tensors", lambda *_: tensors)
    family = dataclasses.replace(families()["llama"], prefix="")
    original = safetensors.numpy.save(arrays)
    types = {"F64": "f8", "F32": "f4", "F16": "f2", "BF16": ml_dtypes.bfloat16}
    other_types = [*types, "I32", "U16", "F8_E4M3", "F4", "C64", "BOOL"]

    def parts(content):
        end = 8 + struct.unpack("<Q", content[:8])[0]
        return json.loads(content[8:end]), content[end:]

    def make(rng):
        if rng.random() < 0.2:  # No checksum covers the values, so most of these are read.
            at = len(original) - rng.randint(2, 16)
            return original[:at] + rng.randbytes(2) + original[at + 2 :]
        if rng.random() < 0.6:
            return damaged(original, rng)
        header, values = parts(original)
        field = rng.choice(["dtype", "shape", "data_offsets"])
        value = rng.choice(other_types if field == "dtype" else [*ODD_VALUES, [2, 3], [6], [0, 24]])
        header[rng.choice(sorted(arrays))][field] = value
        text = json.dumps(header).encode()
        return struct.pack("<Q", len(text)) + text + values

    def read(path):
        files = TensorFiles([path])
        stored = hf_folder.match_tensors(files, family, Config(), path).names
        return {name: files.read(stored[name]) for name in tensors}

    for content, found in accepted(count, tmp_path / "model.safetensors", make, read):
        header, values = parts(content)
        assert len(values) == len(parts(original)[1])
        for name, array in found.items():
            start, end = header[name]["data_offsets"]
            expected = np.frombuffer(values[start:end], types[header[name]["dtype"]])
            np.testing.assert_array_equal(array, expected.reshape(arrays[name].shape))
