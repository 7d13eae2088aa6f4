"""The types of a GGUF file's tensors, and how it is written."""

import tracemalloc

import gguf
import numpy as np
import pytest
import transformers

from gptmesh.mesh import regions
from tests.families.designs import GEMMA4
from tests.interop import llama_cpp
from tests.interop.gguf_files import PROMPT, exported, saved
from tests.interop.tiny_models import refusal, their_logits


@pytest.mark.parametrize(
    ("dtype", "kind", "error"),
    [("float16", "F16", 0.01), ("bfloat16", "BF16", 0.06), ("q8_0", "Q8_0", 0.1)],
)
def test_a_narrow_file_has_that_type_and_nearly_the_same_logits(dtype, kind, error, tmp_path):
    theirs, file = saved(tmp_path), exported(tmp_path, dtype)
    kinds = {x.name: x.tensor_type.name for x in gguf.GGUFReader(file).tensors}
    assert (kinds["blk.0.attn_q.weight"], kinds["output_norm.weight"]) == (kind, "F32")
    ids, logits = llama_cpp.last_logits(file, PROMPT)
    np.testing.assert_allclose(logits, their_logits(theirs, ids[None])[0, -1], atol=error)


def test_q4_0_holds_closer_weights_than_llama_cpps_rounding_and_it_reads_them(tmp_path):
    theirs, file = saved(tmp_path), exported(tmp_path, "q4_0")
    stored = {x.name: x for x in gguf.GGUFReader(file).tensors}
    kinds = [
        stored[f"{x}.weight"].tensor_type.name for x in ("token_embd", "output", "blk.0.ffn_up")
    ]
    assert kinds == ["Q8_0", "Q8_0", "Q4_0"]
    kind, exact = gguf.GGMLQuantizationType.Q4_0, theirs.model.layers[0].mlp.up_proj.weight.data
    ours, plain = (
        np.square(gguf.dequantize(x, kind) - exact.numpy()).sum()
        for x in (stored["blk.0.ffn_up.weight"].data, gguf.quantize(exact.numpy(), kind))
    )
    assert ours < 0.95 * plain
    unpacked = {"quantization_config": transformers.GgufConfig(dequantize=True)}
    read = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=file.name, **unpacked
    )
    theirs.load_state_dict(read.state_dict())
    ids, logits = llama_cpp.last_logits(file, PROMPT)
    np.testing.assert_allclose(logits, their_logits(theirs, ids[None])[0, -1], atol=0.1)


def test_a_file_is_whole_or_absent_and_never_overwritten(tmp_path):
    theirs = saved(tmp_path)
    theirs.lm_head.weight.data[5, 5] = 1e5
    theirs.save_pretrained(tmp_path / "source")
    (tmp_path / ".gptmesh-unfinished-0123abcd-float16.gguf").write_text("left by a kill")
    assert "too large for float16" in refusal(exported, tmp_path, "float16")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
    content = exported(tmp_path).read_bytes()
    assert "already exists" in refusal(exported, tmp_path)
    assert (tmp_path / "float32.gguf").read_bytes() == content


@pytest.mark.parametrize("dtype", ["bfloat16", "q4_0"])
def test_a_table_is_written_in_bands_which_change_no_byte(dtype, tmp_path, monkeypatch):
    rows = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 4000)
    saved(tmp_path, "gemma4_text", **GEMMA4 | rows | {"hidden_size_per_layer_input": 256})
    at_once = exported(tmp_path, dtype).rename(tmp_path / "at-once.gguf")
    monkeypatch.setattr(regions, "BAND_ELEMENTS", 2**15)
    tracemalloc.start()
    try:
        in_bands, (_, peak) = exported(tmp_path, dtype), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert in_bands.read_bytes() == at_once.read_bytes()
    assert peak < 4000 * 5 * 256 * 2  # Half of the largest table in float32.
