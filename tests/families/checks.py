"""What every family must pass against transformers, on small random models of odd shapes."""

import contextlib
import copy
import random

import numpy as np
import torch
import transformers

import gptmesh
from gptmesh.config import Config
from gptmesh.interop.hf_export import export_hf
from gptmesh.mesh.xla import without_xla
from gptmesh.sampling.engine import Sample
from gptmesh.sampling.options import SamplingOptions
from tests.helpers import assert_all_close, gradients, on_mesh
from tests.interop.tiny_models import (
    edit_json,
    open_pretrained,
    refusal,
    save_their_model,
    their_logits,
)

N_CTX, N_VOCAB = 22, 263
MESHES = [
    "x:2,y:2 batch:x,heads:y,intermediate_expanded:y,vocab:y,experts:y",
    "x:2,y:2 sequence:x,embd:y",
    "x:2,y:2 features_per_head:x,memory_length:y",
]
GAINS_FROM_ONE = ("gemma2", "gemma3_text", "qwen3_5_text")
# transformers' grouped product of experts takes only aligned sizes, and its sdpa caps no scores.
EAGER = {"experts_implementation": "eager", "attn_implementation": "eager"}


def their_config(family, seed=0, **settings):
    """Every size is even, so that a mesh can split it, and few are multiples of a vector."""
    rng = random.Random(f"{family} {seed}")
    kv_heads, groups = rng.choice([2, 4]), rng.choice([1, 3] if seed % 2 else [2, 3])
    shape = {
        "vocab_size": N_VOCAB,
        "num_hidden_layers": 2,
        "num_attention_heads": kv_heads * groups,
        "num_key_value_heads": kv_heads,
        "hidden_size": kv_heads * groups * rng.choice([2, 3, 5]) * 2,
        "head_dim": rng.choice([6, 10, 18]),
        "intermediate_size": rng.choice([14, 38, 50]),
        "max_position_embeddings": N_CTX,
        "tie_word_embeddings": bool(seed % 2),
        "bos_token_id": 256,
        "eos_token_id": 256,
        "pad_token_id": None,
    }
    chosen = {key: value for key, value in (shape | settings).items() if value is not ...}
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(chosen))


def their_model(family, seed=0, **settings):
    config = their_config(family, seed, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, **EAGER)
    return randomized(model, family, seed)


def randomized(model, family, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        mean = "norm" in name and name.endswith("weight") and family not in GAINS_FROM_ONE
        mean = 1 if "linear_attn.norm" in name else -3 if "A_log" in name else mean  # Slow decay.
        parameter.data.normal_(float(mean), 0.2, generator=generator)
        if family == "gemma4_text" and "k_norm" in name:
            # Nothing else scales its scores, and large ones drown transformers in rounding.
            parameter.data *= 0.25
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1, generator=generator)
    return model.eval()


def check_family(family, folder, seed=0, keys={}, **settings):  # noqa: B006
    """`...` as a setting leaves it out. Seed 0 runs on one device, and the others on a mesh.

    `keys` are ours, for opening and training the model.
    """
    theirs = their_model(family, seed, **settings)
    source = save_their_model(theirs, folder / "source")
    mesh = on_mesh(MESHES[(seed - 1) % len(MESHES)] if seed else "x:1") | keys
    tokens = np.random.default_rng(seed).integers(0, 256, (2, N_CTX + 1), np.int32)
    with without_xla():
        _check_inference(theirs, source, mesh, tokens[:, :-1])
        _check_gradients(theirs, source, mesh, tokens, folder / "gradients")
    _check_export(theirs, source, folder / "export", tokens[:, :-1])


def _check_inference(theirs, source, mesh, tokens):
    with contextlib.closing(gptmesh.load(source, **mesh)) as ours:
        expected = their_logits(theirs, tokens)
        np.testing.assert_allclose(ours.logits(tokens), expected, rtol=0, atol=1e-4)
        # The prompt is longer than any window here, and so is what follows it.
        prompt, options = list(b"Once upon"), SamplingOptions(max_tokens=5, temperature=0)
        for _ in range(2):  # As in a chat, the second turn goes on from the first one's state.
            [sample] = ours.sample([Sample(prompt, 0)], options, logprobs=True, keep_state=True)
            _check_sample(theirs, sample)
            prompt = [*prompt, *sample.tokens, *b" a "]


def _check_sample(theirs, sample):
    row = np.array([[*sample.prompt, *sample.tokens]])
    logits = torch.from_numpy(their_logits(theirs, row)[0, len(sample.prompt) - 1 :])
    greedy = logits[:, :257].argmax(-1).tolist()
    assert sample.tokens == greedy[:-1] and (len(sample.tokens) == 5 or greedy[-1] == 256)
    expected = logits.log_softmax(-1)[range(len(sample.tokens)), sample.tokens]
    np.testing.assert_allclose(sample.logprobs, expected, rtol=0, atol=1e-4)


def _check_gradients(theirs, source, mesh, tokens, folder):
    pretrained = open_pretrained(source)
    config = Config.from_dict(pretrained.values | mesh | {"train_batch_size": len(tokens)})
    arrays = {name: pretrained.weights.read(name) for name in pretrained.weights.shapes}
    batch = {"tokens": tokens[:, :-1]}, tokens[:, 1:]
    loss, found = gradients(config, arrays, lambda *_: batch)

    ids = torch.from_numpy(tokens).long()
    logits = theirs(ids[:, :-1]).logits
    expected_loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), ids[:, 1:])
    expected_loss.backward()
    assert abs(loss - expected_loss.item()) < 1e-5
    # Their gradients get our names by being saved and imported as if they were weights.
    holder = type(theirs)(theirs.config)
    slopes = {k: x.grad for k, x in theirs.named_parameters(remove_duplicate=False)}
    holder.load_state_dict(theirs.state_dict() | slopes)
    imported = open_pretrained(save_their_model(holder, folder)).weights
    offset = theirs.config.model_type in GAINS_FROM_ONE
    trained = (name for name in imported.shapes if not name.endswith("/scale"))
    expected = {x: imported.read(x) - (offset and x.endswith("/g")) for x in trained}
    assert_all_close(found, expected, rtol=1e-4, atol=1e-5)
    assert max(np.abs(x).max() for x in expected.values()) > 0.01


def _check_export(theirs, source, folder, tokens):
    pretrained = open_pretrained(source)
    config = Config.from_dict(pretrained.values)
    export_hf(config, pretrained.weights, pretrained.tokenizer, str(folder))
    again, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **EAGER
    )
    assert not any(report.values()) and type(again) is type(theirs)
    np.testing.assert_allclose(their_logits(again, tokens), their_logits(theirs, tokens), atol=1e-5)
    assert open_pretrained(str(folder)).values == pretrained.values


def imported_values(family, folder, settings={}, **edits):  # noqa: B006
    """Our keys, after `edits` to the config.json that transformers wrote."""
    save_their_model(their_model(family, **settings), folder)
    edit_json(folder / "config.json", **edits)
    return open_pretrained(str(folder)).values


def assert_refused_by_name(family, folder, key, value, settings={}, **edits):  # noqa: B006
    message = refusal(lambda: imported_values(family, folder, settings, **{key: value}, **edits))
    assert f'config.json: "{key}" is ' in message
