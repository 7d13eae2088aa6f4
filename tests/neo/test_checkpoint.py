import numpy as np
import pytest

import gptmesh
from gptmesh.model.weights import weight_shapes
from gptmesh.neo import DEFAULTS
from gptmesh.neo.checkpoint import open_checkpoint
from gptmesh.runtime import tf
from tests.helpers import stored_arrays, write_run_inputs
from tests.interop.tiny_models import (
    LOCAL,
    TOKENS,
    our_logits,
    refusal,
    their_logits,
    their_model,
    tiny_config,
)

CONFIG = tiny_config(**LOCAL, **DEFAULTS)


def neo_variables(model):
    """A transformers GPT-Neo's weights, named and laid out as GPT-Neo's trainer stores them."""
    body = model.transformer
    variables = {"wte": body.wte.weight, "wpe": body.wpe.weight}
    variables |= {"ln_f/g": body.ln_f.weight, "ln_f/b": body.ln_f.bias}
    for index, block in enumerate(body.h):
        attention, mlp = block.attn.attention, block.mlp
        in_block = {
            "norm_1/g": block.ln_1.weight,
            "norm_1/b": block.ln_1.bias,
            "norm_2/g": block.ln_2.weight,
            "norm_2/b": block.ln_2.bias,
            "attn/q": attention.q_proj.weight.T,
            "attn/k": attention.k_proj.weight.T,
            "attn/v": attention.v_proj.weight.T,
            "attn/o": attention.out_proj.weight.T,
            "attn/compute_output_bias/o_b": attention.out_proj.bias,
            "mlp/conv1d_main/c_fc/kernel": mlp.c_fc.weight.T,
            "mlp/conv1d_main/c_fc/bias": mlp.c_fc.bias,
            "mlp/conv1d_main/c_proj/kernel": mlp.c_proj.weight.T,
            "mlp/conv1d_main/c_proj/bias": mlp.c_proj.bias,
        }
        variables |= {f"h{index}/{name}": value for name, value in in_block.items()}
    return {f"gpt2/{name}": value.detach().float().numpy() for name, value in variables.items()}


def save(folder, variables, step=7, dtype=tf.float32):
    prefix = str(folder / f"model.ckpt-{step}")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tensors = {name: tf.cast(value, dtype) for name, value in variables.items()}
        tensors["global_step"] = tf.constant(step, tf.int64)
        session.run(
            tf.raw_ops.SaveV2(
                prefix=prefix,
                tensor_names=list(tensors),
                shape_and_slices=[""] * len(tensors),
                tensors=list(tensors.values()),
            )
        )
    return prefix


@pytest.fixture
def variables():
    return neo_variables(their_model("gpt_neo"))


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16], ids=["float32", "bfloat16"])
def test_a_checkpoint_gives_transformers_logits(dtype, tmp_path):
    model = their_model("gpt_neo").bfloat16()
    checkpoint = open_checkpoint(save(tmp_path, neo_variables(model), dtype=dtype), CONFIG)
    assert (checkpoint.step, checkpoint.weights.shapes) == (7, weight_shapes(CONFIG))
    np.testing.assert_allclose(
        our_logits(CONFIG, checkpoint.weights), their_logits(model), atol=1e-5
    )


def test_axial_positions_give_the_logits_of_the_table_that_gpt_neo_makes_of_them(tmp_path):
    model, random = their_model("gpt_neo"), np.random.default_rng(0)
    rows, columns = (random.normal(0, 0.3, (size, 32)).astype(np.float32) for size in (3, 4))
    model.transformer.wpe.weight.data.numpy()[...] = ((rows[:, None] + columns) / 2).reshape(12, 32)
    variables = neo_variables(model) | {"gpt2/axial_wpe_1": rows, "gpt2/axial_wpe_2": columns}
    del variables["gpt2/wpe"]
    config = CONFIG.replace(axial_pos_emb=[3, 4])
    weights = open_checkpoint(save(tmp_path, variables), config).weights
    np.testing.assert_allclose(our_logits(config, weights), their_logits(model), atol=1e-5)


def test_slots_are_laid_out_like_their_weights(variables, tmp_path):
    factors = {"": 1, "/adam_m": 2, "/adam_v": 4}
    stored = {
        name + end: value * k for name, value in variables.items() for end, k in factors.items()
    }
    weights = open_checkpoint(save(tmp_path, stored), CONFIG).weights
    assert len(weights.shapes) == 3 * len(variables)
    for name in weight_shapes(CONFIG):
        np.testing.assert_array_equal(weights.read(f"{name}/adam_m"), 2 * weights.read(name))
        np.testing.assert_array_equal(weights.read(f"{name}/adam_v"), 4 * weights.read(name))


def test_a_folder_means_its_newest_checkpoint_wherever_it_was_written(variables, tmp_path):
    older = save(tmp_path, variables, step=9)
    save(tmp_path, variables, step=10)
    (tmp_path / "checkpoint").write_text(f'model_checkpoint_path: "{tmp_path}/gone/model.ckpt-10"')
    assert open_checkpoint(str(tmp_path), CONFIG).step == 10
    assert open_checkpoint(f"{older}.index", CONFIG).step == 9


def test_a_config_without_a_vocabulary_takes_the_checkpoints(variables, tmp_path):
    checkpoint = open_checkpoint(save(tmp_path, variables), CONFIG.replace(n_vocab=None))
    assert checkpoint.weights.shapes["wte"] == (257, 32)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"n_embd": 64}, '"gpt2/wte" has the shape [257, 32], but config needs [257, 64]'),
        ({"n_layer": 3, "attention_types": None}, 'lacks "gpt2/h2/norm_1/g"'),
        ({"n_layer": 1, "attention_types": None}, 'holds "gpt2/h1/'),
        ({"n_inner": 40}, 'c_fc/kernel" has the shape [32, 128], but config needs [32, 40]'),
        ({"scale_attention": True}, '"scale_attention" is true'),
        ({"qkv_bias": True}, '"qkv_bias" is true'),
        ({"logit_soft_cap": 30}, '"logit_soft_cap" is 30'),
        ({"scalenorm": True}, '"scalenorm" is true'),
        ({"attention_types": [[["global", "linear"], 1]]}, 'holds "linear"'),
        ({"attention_types": [[["global", "none"], 1]]}, 'holds "none"'),
    ],
)
def test_the_config_of_another_model_is_refused(changes, words, variables, tmp_path):
    prefix = save(tmp_path, variables)
    assert words in refusal(open_checkpoint, prefix, CONFIG.replace(**changes))


def test_what_is_not_a_gpt_neo_checkpoint_is_refused(tmp_path):
    assert "no TensorFlow checkpoint" in refusal(open_checkpoint, str(tmp_path), CONFIG)
    save(tmp_path, {"model/wte": np.zeros((2, 2))})
    assert "written by GPT-Neo" in refusal(open_checkpoint, str(tmp_path), CONFIG)


@pytest.mark.parametrize("pattern", ["*.index", "*.data-*"])
@pytest.mark.parametrize("damage", ["cut", "changed", "missing"])
def test_a_damaged_checkpoint_is_named(pattern, damage, variables, tmp_path):
    prefix = save(tmp_path, variables)
    (path,) = tmp_path.glob(pattern)
    content = path.read_bytes()
    path.unlink()
    if damage != "missing":
        rest = b"\xff" * 8 + content[508:] if damage == "changed" else b""
        path.write_bytes(content[:500] + rest)

    def read_everything():
        our_logits(CONFIG, open_checkpoint(prefix, CONFIG).weights)

    assert refusal(read_everything).startswith(prefix)


@pytest.mark.parametrize("resume", [False, True])
def test_an_imported_checkpoint_opens_on_any_mesh_and_resumes_if_asked(
    resume, tmp_path, cli, uncompiled
):
    model = their_model("gpt_neo")
    variables = neo_variables(model)
    slots = {f"{k}/adam_{slot}": v * v for k, v in variables.items() for slot in "mv"}
    (tmp_path / "neo").mkdir()
    save(tmp_path / "neo", variables | slots)
    keys = {"n_layer": 2, "n_head": 2, "n_embd": 32, "n_ctx": 12, "train_steps": 9, **LOCAL}
    config, text = write_run_inputs(tmp_path, **keys, tokenizer="bytes", eval_steps=0)
    run, flags = tmp_path / "run", ["--config", config] + ["--resume"] * resume
    assert cli("import", tmp_path / "neo", "--output", run, *flags)[0] == 0
    logits = gptmesh.load(run, mesh_shape="x:2", layout="heads:x,vocab:x").logits(TOKENS)
    np.testing.assert_allclose(logits, their_logits(model), atol=1e-4)
    assert ("wte/adam_v" in stored_arrays(run)) == resume
    assert gptmesh.train(run, text).steps_taken == (2 if resume else 9)


def test_gpt_neos_command_line_goes_on_from_its_checkpoint_and_leaves_it_alone(
    variables, tmp_path, cli, uncompiled
):
    slots = {f"{k}/adam_{slot}": v * v for k, v in variables.items() for slot in "mv"}
    save(tmp_path / "run", variables | slots)
    theirs = {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    keys = {"n_layer": 2, "n_head": 2, "n_embd": 32, "n_ctx": 12, "train_steps": 9, **LOCAL}
    config, text = write_run_inputs(tmp_path, **keys, datasets=[str(tmp_path / "data")])
    assert cli("prepare", text, "--output", tmp_path / "data", "--tokenizer", "bytes")[0] == 0
    status, _, errors = cli("--model", config)
    assert status == 0 and "Importing" in errors and "at step 7" in errors
    status, output, errors = cli("--model", config, "--predict")
    assert status == 0 and output and "Importing" not in errors
    assert {path: path.read_bytes() for path in theirs} == theirs


def test_gpt2s_tokenizer_is_not_assumed_for_another_vocabulary(variables, tmp_path, cli):
    save(tmp_path / "neo", variables)
    keys = {"n_layer": 2, "n_head": 2, "n_embd": 32, "n_ctx": 12, **LOCAL}
    config, _ = write_run_inputs(tmp_path, **keys, datasets=["lost"])
    status, _, errors = cli(
        "import", tmp_path / "neo", "--config", config, "--output", tmp_path / "o"
    )
    assert status == 2 and "257 ids are not GPT-2's" in errors
