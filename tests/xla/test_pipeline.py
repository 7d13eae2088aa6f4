"""A pipeline gives one device's losses, weights, scores and tokens."""

import random
import subprocess
import sys

import numpy as np
import pytest

import gptmesh
from gptmesh.data.answer_rows import pack_answers
from gptmesh.errors import InputError
from gptmesh.estimator.compiling import without_weights
from gptmesh.mesh.tiling import count_microbatches
from gptmesh.model.stages import stages_of
from gptmesh.plan.mesh_choice import fit_for_training
from gptmesh.runs.sources import StoredModel, write_run
from gptmesh.steps.decode import state_types
from gptmesh.tokenizer import load_tokenizer
from tests.helpers import (
    DROPOUT,
    EXPERTS,
    assert_all_close,
    assert_same_bits,
    language_model,
    logged,
    on_mesh,
    random_weights,
    small_config,
    snapshot_of,
    train_steps,
    write_run_inputs,
)
from tests.model.test_combinations import draw, on_one_device, train_and_resume
from tests.objectives.test_grpo import random_rollouts
from tests.objectives.test_objectives import pair_batch
from tests.sampling.checks import assert_decoding_equals_the_full_pass, full_pass
from tests.sizes import sized
from tests.xla.engines import mesh_of, natively
from tests.xla.test_training import LOOPED, PAIRS, assert_trains_as_natively

STAGED = LOOPED | {"n_layer": 4, "log_grads": True, "gradient_clipping": 0.5}
N_SEEDS = 12


def draw_with_stages(seed):
    """A random model and layout, with 2, 3 or 4 stages on an axis of their own."""
    rng, stages = random.Random(f"stages {seed}"), 2 + seed % 3
    config = draw(seed).replace(offload=False, reversible=False, share_parameters=False)
    interleave = 1 + seed // 3 % 2
    kinds = list(config.layer_attention[rng.choice([0, 1, 1]) :])
    repeats = stages * interleave * (rng.choice([1, 2]) if len(kinds) * interleave == 1 else 1)
    n_layer = len(kinds) * repeats
    axes = config.mesh_shape.split(",")
    axes.insert(rng.randint(0, len(axes)), f"p:{stages}")
    config = config.replace(
        n_layer=n_layer,
        attention_types=[[kinds, repeats]],
        moe_layers=list(range(len(kinds) - 1, n_layer, len(kinds))) if config.moe_layers else [],
        mesh_shape=",".join(axes),
        layout=f"{config.layout},layers:p",
        pipeline_interleave=interleave,
        train_batch_size=rng.choice([4, 14, 24]),
        activation_function="gelu" if config.rezero else config.activation_function,
    )
    if rng.random() < 0.3:
        config = config.replace(lora_rank=2, weight_dtype=rng.choice(["auto", "int8"]))
    return config


@pytest.mark.parametrize("seed", sized(release=range(N_SEEDS)))
def test_a_random_combination_trains_as_one_device_and_resumes_exactly(seed, tmp_path):
    config = draw_with_stages(seed).replace(model_path=str(tmp_path), steps_per_checkpoint=2)
    arrays, norms = random_weights(config, std=0.1), []

    class Norms(gptmesh.Hook):
        def after_step(self, state):
            norms.append(state.figures["grad_norm"])

    losses, unbroken, resumed = train_and_resume(config, arrays, [Norms()])
    with natively():
        expected = train_steps(on_one_device(config), 4, arrays)
    np.testing.assert_allclose(losses, expected.series("loss"), rtol=0, atol=1e-4, equal_nan=False)
    np.testing.assert_allclose(norms, expected.series("grad_norm"), 1e-4, equal_nan=False)
    assert unbroken.keys() == expected.arrays.keys()
    assert_same_bits(resumed, unbroken)


def test_the_draws_cover_what_a_pipeline_combines_with():
    configs = [draw_with_stages(seed) for seed in range(N_SEEDS)]
    keys = "lora_rank moe_layers split_weights split_slots recompute_grad res_dropout no_weight_tie"
    for key in [*keys.split(), "mask_documents"]:
        assert {bool(getattr(config, key)) for config in configs} == {False, True}, key
    for dimension in ("batch", "heads", "vocab", "experts", "sequence", "embd"):
        assert any(config.shards(dimension) > 1 for config in configs), dimension
    shapes = [(stages_of(config), count_microbatches(config)) for config in configs]
    assert {(x.n_stages, x.interleave) for x, _ in shapes} == {
        (p, v) for p in (2, 3, 4) for v in (1, 2)
    }
    assert {x.run.period for x, _ in shapes} == {x.chunk_passes for x, _ in shapes} == {1, 2}
    assert any(m < x.n_stages for x, m in shapes) and any(m > 3 * x.n_stages for x, m in shapes)


CASES = {
    "interleaved, with ZeRO-1, experts and dropout": on_mesh("p:2,x:2 layers:p,batch:x")
    | {"pipeline_interleave": 2, "split_slots": True, "train_batch_size": 14, **DROPOUT}
    | {**EXPERTS, "moe_layers": [0, 1, 2, 3]},
    "three stages, with tensor parallelism": on_mesh("x:2,p:3 layers:p,heads:x,vocab:x")
    | {"n_layer": 6, "recompute_grad": True, "train_batch_size": 11, "rotary_emb": True},
    "FSDP and Muon": on_mesh("p:2,x:2 layers:p,batch:x")
    | {"split_weights": True, "opt_name": "muon", "muon_lr": 0.005},
    "new tokens beside a narrow base": on_mesh("p:4 layers:p")
    | {"lora_rank": 2, "weight_dtype": "int4", "lora_dropout": 0.1, "lora_token_ids": [3]},
    "one microbatch": on_mesh("p:4 layers:p") | {"tokens_per_mb_per_replica": 128},
}


@pytest.mark.parametrize("name", sized(slow=list(CASES)[:1], release=list(CASES)[1:]))
def test_a_pipeline_trains_as_one_device(name):
    config, weight_norms = small_config(**STAGED | CASES[name]), []

    class WeightNorms(gptmesh.Hook):
        def after_step(self, state):
            weight_norms.append(state.weight_norms())

    found = assert_trains_as_natively(config, hooks=[WeightNorms()])
    assert found.series("clipped").all()
    assert_all_close(weight_norms[2], weight_norms[-1], rtol=1e-4)


@pytest.mark.release
@pytest.mark.parametrize(
    "keys",
    [
        {"gradient_combination": "adasum"},
        {"gradient_combination": "weighted", "replica_weights": [1, 3], "replica_clipping": 0.3},
    ],
    ids=["adasum", "weighted"],
)
def test_replicas_are_combined_over_the_whole_model(keys):
    replicas = small_config(**STAGED | keys | on_mesh("x:2 batch:x"))
    config = replicas.replace(**on_mesh("p:2,x:2 layers:p,batch:x"))
    assert_trains_as_natively(config, native_config=replicas)


@pytest.mark.parametrize(
    "keys", sized(slow=[{"lora_rank": 2}], release=[{"pipeline_interleave": 2}]), ids=str
)
def test_dpo_on_packed_pairs_compares_with_a_model_in_the_same_stages(keys):
    config = small_config(**STAGED | PAIRS | keys | on_mesh("p:2 layers:p"))
    assert_trains_as_natively(config, pair_batch)


def save_teacher(folder, n_layer):
    config = small_config(**LOOPED | {"n_layer": n_layer, "n_embd": 24, "n_vocab": 257})
    snapshot = snapshot_of(random_weights(config, seed=1))
    write_run(StoredModel(config, load_tokenizer("bytes"), snapshot), str(folder), False, ())
    return str(folder)


@pytest.mark.release
def test_a_teacher_may_have_another_depth_and_width(tmp_path):
    keys = {"objective": "distill", "teacher": save_teacher(tmp_path / "t", 6), "n_vocab": 257}
    assert_trains_as_natively(small_config(**STAGED | keys | on_mesh("p:2 layers:p")))


@pytest.mark.release
def test_sampled_answers_fill_as_many_microbatches_as_they_need():
    keys = {"objective": "grpo", "rewards": "valid_json", "grpo_beta": 0.3, "n_ctx": 24}
    keys |= {"train_batch_size": 32, "pipeline_interleave": 2, **on_mesh("p:2 layers:p")}
    batches = [
        pack_answers(random_rollouts(random.Random(count), count), 32, 24, 1, True)
        for count in (32, 1, 16)
    ]
    n_used = [(labels >= 0).any(1).sum() for _, labels in batches]
    assert len(set(n_used)) == 3 and max(n_used) > 4
    assert_trains_as_natively(small_config(**STAGED | keys), lambda _, step: batches[step])


@pytest.mark.release
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_16_bits_give_the_losses_of_one_device(precision):
    config = small_config(**STAGED | on_mesh("p:2 layers:p"), precision=precision)
    arrays = random_weights(config)
    found, expected = (train_steps(x, 3, arrays) for x in (config, on_one_device(config)))
    assert not found.series("skipped_steps").any()
    np.testing.assert_allclose(found.series("loss"), expected.series("loss"), 0, 0.01)


def assert_scores_and_decodes_as_pytorch(config):
    arrays = random_weights(config, std=0.1)
    model = language_model(config, arrays)
    tokens = np.random.default_rng(0).integers(0, 8, (3, 11), np.int32)
    np.testing.assert_allclose(model.logits(tokens), full_pass(config, arrays, tokens), atol=1e-4)
    if not config.mlm_training:
        assert_decoding_equals_the_full_pass(model, arrays, [tokens[0, :6], tokens[1, :1]], 6)


@pytest.mark.slow
def test_each_stage_scores_and_decodes_with_its_own_layers_and_their_state():
    keys = {"attention_types": [[["linear", "global"], 3]], "n_layer": 6}
    assert_scores_and_decodes_as_pytorch(small_config(**keys, **on_mesh("p:3 layers:p")))


@pytest.mark.parametrize("seed", sized(release=range(6)))
def test_a_random_combination_scores_and_decodes_as_pytorch(seed):
    config = draw_with_stages(seed).replace(lora_rank=0, weight_dtype="auto")
    assert_scores_and_decodes_as_pytorch(config)


def test_a_stage_holds_only_its_own_blocks():
    config = small_config(**STAGED | {"n_layer": 8, "pipeline_interleave": 2})
    config = config.replace(**on_mesh("x:2,p:2 layers:p,batch:x"))
    binder, arrays = without_weights(config, mesh_of(config)), random_weights(config)
    binder.declare()
    binder.store.load(None, list(arrays), lambda name, region: arrays[name][region])
    buffers = {x for variable in binder.store.variables.values() for x in variable.held.buffers}
    for device, blocks in enumerate([(0, 1, 4, 5), (2, 3, 6, 7)] * 2):
        held = {binder.mesh.runtime.get(x.array, device).tobytes() for x in buffers}
        own = [x for x in arrays if not x.startswith("h") or int(x[1]) in blocks]
        assert held == {arrays[name].tobytes() for name in own}
    saved = [(name, x) for name, _, x in binder.store.fetch(None, arrays)]
    assert len(saved) == len(arrays)
    assert_same_bits(dict(saved), arrays)
    assert len(state_types(binder.declare())) == 2 * 4  # Those blocks' keys and values.


@pytest.mark.release
def test_a_whole_run_validates_and_samples_as_on_one_device(tmp_path):
    keys = {"n_layer": 4, "no_bias": True, "epsilon": 1e-3, "eval_every": 4, "sample_every": 4}
    inputs = write_run_inputs(tmp_path, **keys, sample_tokens=6)
    staged, alone = tmp_path / "staged", tmp_path / "alone"
    gptmesh.train(*inputs, model_path=staged, pipeline_interleave=2, **on_mesh("p:2 layers:p"))
    with natively():
        gptmesh.train(*inputs, model_path=alone)
    found, expected = ([x["loss"] for x in logged(run, "eval")] for run in (staged, alone))
    assert len(found) >= 2 and found == pytest.approx(expected, abs=1e-4)
    assert (staged / "samples.jsonl").read_text() == (alone / "samples.jsonl").read_text() != ""


@pytest.mark.release
def test_a_stage_may_wait_over_a_minute_for_another_in_its_process():
    program = """if True:
        import time, jax, numpy as np
        from gptmesh.cluster.pjrt_client import start_jax
        start_jax("this test")
        def late(x):
            return jax.pure_callback(lambda x: (time.sleep(65 * float(x)), x)[1], x, x)
        send = jax.pmap(lambda x: jax.lax.ppermute(late(x), "p", [(1, 0)]), "p")
        print(send(np.float32([0, 1])))"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "[1. 0.]\n"), result.stderr


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"n_layer": 9}, r"its 9 layers are not 2 equal runs .* Make the stages 3 or 9\.$"),
        ({"n_layer": 6, "pipeline_interleave": 2}, r"not 4 equal .* product 2 or 3 or 6, as with"),
        ({"n_layer": 6, "attention_types": [[["global", "local"], 3]]}, r"the stages 3\.$"),
        ({**EXPERTS}, 'Leave "layers" out'),
        ({"reversible": True}, 'is "reversible"'),
        ({"share_parameters": True}, 'has "share_parameters"'),
        ({"per_layer_embd": 4}, 'has "per_layer_embd"'),
        ({"kv_shared_layers": 1}, "shares keys and values"),
        ({"layout": "layers:p,vocab:p"}, 'both "layers" and "vocab"'),
    ],
)
def test_layers_that_do_not_repeat_in_each_stage_are_refused(keys, words):
    with pytest.raises(InputError, match=words):
        stages_of(small_config(**STAGED | on_mesh("p:2 layers:p") | keys))


def test_fewer_microbatches_than_stages_draw_a_warning(caplog):
    config = small_config(**STAGED | on_mesh("p:4 layers:p"))
    fit_for_training(config.replace(train_batch_size=4))
    assert "idle" not in caplog.text
    fit_for_training(config.replace(train_batch_size=1))
    assert "idle 75% of the time" in caplog.text


@pytest.mark.parametrize(
    ("engine", "n_layer", "words"),
    [("tensorflow", 2, "Set GPTMESH_ENGINE=xla"), ("xla", 3, "Make the stages 3.")],
)
def test_a_pipeline_that_cannot_run_is_refused_before_the_run_starts(
    engine, n_layer, words, tmp_path, cli, monkeypatch
):
    monkeypatch.setenv("GPTMESH_ENGINE", engine)
    config, text = write_run_inputs(tmp_path, n_layer=n_layer, **on_mesh("p:2 layers:p"))
    status, _, message = cli("train", config, "--data", text)
    assert status == 2 and words in message
    assert not (tmp_path / "run").exists()
