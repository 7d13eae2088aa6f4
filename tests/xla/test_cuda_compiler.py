"""Real steps, compiled for real GPUs by the CUDA compiler. Nothing here runs on one."""

import importlib.util
import json
import re

import jax
import numpy as np
import pytest

from gptmesh.config import load_config
from gptmesh.estimator.compiling import (
    compile_training,
    described_mesh,
    lower_training,
    without_weights,
)
from gptmesh.estimator.decoding import EXAMPLE_STEP, as_arrays
from gptmesh.estimator.xla_decoding import XlaDevice
from gptmesh.plan.estimate import Planner
from gptmesh.plan.hardware import named
from gptmesh.sampling.engine import Step
from gptmesh.sampling.options import SampledIds, SamplingOptions
from tests.helpers import on_mesh, run_command, small_config
from tests.sizes import sized

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin"), reason="the cuda extra is not installed"
)

GPUS = sized(slow=["h100"], release=["rtx4090", "b200", "rtx5090", "a100-80gb"])
MODEL = {
    **{"n_layer": 2, "attention_types": None, "n_embd": 256, "n_kv_head": 2, "n_ctx": 256},
    **{"n_vocab": 1000, "rotary_emb": True, "rms_norm": True, "no_bias": True, "qkv_bias": False},
    **{"precision": "bfloat16", **on_mesh("x:2,y:2 batch:x,heads:y,vocab:y")},
}
# Llama 2 7B's shape.
SEVEN_BILLION = {
    **{"n_layer": 32, "n_head": 32, "n_embd": 4096, "n_inner": 11008, "n_vocab": 32000},
    **{"rotary_emb": True, "rms_norm": True, "no_bias": True, "qkv_bias": False, "mlp_glu": True},
    **{"activation_function": "silu", "no_weight_tie": True, "n_ctx": 1024, "lora_rank": 16},
    **{"train_batch_size": 8, "tokens_per_mb_per_replica": 1024, "precision": "bfloat16"},
    **{"weight_dtype": "bfloat16", "preferred_shape": "conversations"},
}


@pytest.fixture(autouse=True)
def optimized_as_for_users(monkeypatch):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def count(operation, executable):
    return len(re.findall(rf" {operation}\(", executable.text))


@pytest.mark.parametrize("gpu", GPUS)
def test_a_split_training_step_compiles(gpu):
    config = small_config(**MODEL, split_slots=True, tokens_per_mb_per_replica=512)
    mesh = described_mesh(config, named(gpu))
    step = mesh.runtime.compile(lower_training(config, mesh)[0].module)
    assert step.text.count('custom_call_target="__cudnn$fmhaSoftmax') == 2
    assert all(count(f"{x}-start", step) for x in ("all-reduce", "all-gather"))
    # One for the microbatches and two for the layers. A scatter that went by rows would be another.
    assert count("while", step) == 3
    assert (
        step.memory["results"] < 1024 < step.memory["arguments"]
    )  # The state is updated in place.


def compiled_decoding(config, gpu):
    """The prefill, and the step."""
    mesh = described_mesh(config, named(gpu))
    binder = without_weights(config, mesh, frozen=True)
    device = XlaDevice(binder, binder.on_xla, SampledIds.of(config, None))
    allocated = device.allocate.lower(2, 256)
    for buffer, result in zip(allocated.writes, allocated.module.results, strict=False):
        buffer.shape = result.shape
    slots, tokens = np.zeros(4, np.int32), np.zeros((4, 64), np.int32)
    step = Step._make(tokens if x.ndim > 1 else slots for x in EXAMPLE_STEP)
    prefill = device.prefill.lower(slots, tokens, slots, 0)
    decode = device.run_decode.lower(step, as_arrays(SamplingOptions()), True)
    return [mesh.runtime.compile(x.module) for x in (prefill, decode)]


@pytest.mark.parametrize("gpu", GPUS)
def test_decoding_compiles_and_updates_its_cache_in_place(gpu):
    for program in compiled_decoding(small_config(**MODEL, weight_dtype="int8"), gpu):
        assert count("while", program) == 0 and program.memory["results"] < 1024


@pytest.mark.release
def test_a_stage_decodes_without_widening_all_its_weights_at_once():
    keys = {"n_layer": 12, "n_embd": 1024, **on_mesh("p:2,x:2 layers:p,batch:x")}
    for program in compiled_decoding(small_config(**MODEL | keys, weight_dtype="int8"), "h100"):
        assert program.memory["results"] < 1024
        assert program.memory["temporaries"] < program.memory["arguments"]


@pytest.mark.release
def test_fsdp_gathers_weights_while_it_multiplies():
    keys = {"n_layer": 6, "n_embd": 2048, "n_head": 16, "n_ctx": 2048, **on_mesh("x:4 batch:x")}
    config = small_config(**MODEL | keys, split_weights=True)
    mesh = described_mesh(config, named("h100"))
    text = mesh.runtime.compile(lower_training(config, mesh)[0].module).text
    gathers = re.findall(r"(%all-gather-start\S*) = ", text)
    spans = [text[text.index(f"{x} = ") : text.index(f"all-gather-done({x})")] for x in gathers]
    assert any("__cublas" in span for span in spans)


@pytest.mark.release
@pytest.mark.parametrize(
    ("model", "gpu"), [("llama_1B", "h100"), ("llama_8B", "h100"), (SEVEN_BILLION, "rtx4090")]
)
def test_large_models_fit_and_the_plan_is_near_the_compilers_memory(model, gpu, tmp_path):
    if isinstance(model, dict):
        (tmp_path / "model.json").write_text(json.dumps(model))
        model = tmp_path / "model.json"
    result = run_command("plan", model, "--hardware", gpu, "--compile", "--json")
    assert (result.returncode, result.stderr) == (0, "")
    plan = json.loads(result.stdout)
    assert plan["compiled"]["fits"] and plan["config"]["fits"]
    assert plan["config"]["peak_bytes"] == pytest.approx(plan["compiled"]["bytes"], rel=0.15)


def compiled_in_stages(config):
    """On four stages, for 8 and for 32 microbatches of one row."""
    staged = config.replace(**on_mesh("p:4 layers:p"), tokens_per_mb_per_replica=config.n_ctx)
    few, many = (staged.replace(train_batch_size=rows) for rows in (8, 32))
    return few, compile_training(few, named("h100")), compile_training(many, named("h100"))


@pytest.mark.slow
def test_a_pipelines_temporaries_do_not_grow_with_its_microbatches():
    config, few, many = compiled_in_stages(small_config(**MODEL | {"n_layer": 4}))
    # But for the batch's int32 positions. A token's stream in one layer is 256 times as large.
    assert many["temporary_bytes"] - few["temporary_bytes"] <= 4 * 24 * config.n_ctx
    planned = Planner(config, named("h100")).estimate(config)
    tokens_and_labels = 2 * 4 * 8 * config.n_ctx
    state = few["state_bytes"] - tokens_and_labels
    assert planned.weights + planned.slots == pytest.approx(state, abs=64)


@pytest.mark.release
@pytest.mark.parametrize("recomputes", [True, False])
def test_four_stages_of_llama_8b_hold_a_third_of_its_state_whatever_the_microbatches(recomputes):
    whole = load_config("llama_8B").replace(split_slots=False, recompute_grad=recomputes)
    config, few, many = compiled_in_stages(whole)
    assert many["temporary_bytes"] - few["temporary_bytes"] <= 4 * 24 * config.n_ctx
    planned = Planner(config, named("h100")).estimate(config)
    assert planned.peak == pytest.approx(few["bytes"], rel=0.05)
    if recomputes:
        alone = compile_training(config.replace(**on_mesh("p:1")), named("h100"))
        assert few["state_bytes"] <= 0.35 * alone["state_bytes"]


@pytest.mark.slow
def test_plan_prints_what_the_compiler_found(cli):
    keys = "--set=n_layer=1", "--set=n_vocab=257", "--set=opt_name=adam", "--set=train_batch_size=2"
    status, output, _ = cli("plan", "shakespeare_char", "--hardware=rtx4090", "--compile", *keys)
    assert status == 0 and re.search(r"step needs [\d.]+ MiB on each device.*\nIt fits", output)


def test_compiling_needs_a_named_gpu(cli):
    status, _, message = cli("plan", "quickstart", "--compile")
    assert status == 2 and "--hardware a100-40gb or" in message


def test_a_step_on_sampled_answers_compiles():
    keys = {"objective": "grpo", "rewards": "valid_json", "grpo_generations": 2, "grpo_beta": 0.1}
    config = small_config(**MODEL | keys | {"attention_types": None}, lora_rank=2)
    lowered, metrics = lower_training(config, mesh := described_mesh(config, named("h100")))
    assert "kl" in metrics and count("while", mesh.runtime.compile(lowered.module)) >= 3


@pytest.mark.release
def test_layers_with_state_compile_for_training():
    keys = {"n_layer": 4, "attention_types": [[["deltanet", "conv"], 2]], "mask_documents": True}
    config = small_config(**MODEL | keys, tokens_per_mb_per_replica=512)
    mesh = described_mesh(config, named("h100"))
    step = mesh.runtime.compile(lower_training(config, mesh)[0].module)
    # Besides the usual three: the state's loop forward, again for the backward pass, and back.
    assert count("while", step) == 3 + 3
