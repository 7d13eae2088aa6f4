"""Plans for pipelines, against the engine's buffers and figures that are worked out by hand."""

import dataclasses
import json
import math

import pytest

import gptmesh
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.cluster.members import Cluster
from gptmesh.config import load_config, read_config_values, write_run_config
from gptmesh.config.loading import keys_without_effect
from gptmesh.config.schema import Sources
from gptmesh.errors import InputError
from gptmesh.estimator.compiling import lower_training
from gptmesh.mesh.session import make_mesh
from gptmesh.mesh.tiling import count_microbatches
from gptmesh.model.weights import weight_specs
from gptmesh.plan import mesh_choice, search
from gptmesh.plan.estimate import Planner
from gptmesh.plan.hardware import cpu_cluster, described, gpu
from gptmesh.runs.job import join_to_train
from tests.helpers import on_mesh, small_config, write_run_inputs

SMALL = {"n_layer": 12, "attention_types": None, "train_batch_size": 24}
ROW_BY_ROW = {"tokens_per_mb_per_replica": 16}
STREAM = 16 * 32 * 4  # The bytes of one row.
# Its blocks' gradients are much larger than its streams. No head or column can be split off.
DEEP = {"n_layer": 16, "n_head": 1, "n_embd": 1023, "n_inner": 4095, "n_ctx": 63}
DEEP |= {"attention_types": None, "train_batch_size": 64}


def model(mesh="p:4 layers:p", **keys):
    return small_config(**SMALL | on_mesh(mesh) | keys)


def taught(config, **teacher):
    sources = Sources(False, small_config(**{"attention_types": None} | teacher))
    return config.replace(objective="distill", teacher="teacher", sources=sources)


def estimate(config, hardware=None):
    return Planner(config, hardware or gpu()).estimate(config)


def slow_links(config, devices, nodes):
    return described(config, "gpu", devices, nodes=nodes, network_bandwidth=1e9)[0]


@pytest.fixture
def plan(cli, tmp_path):
    def run(keys, *flags):
        (path := tmp_path / "model.json").write_text(json.dumps({"n_vocab": 37} | keys))
        return cli("plan", path, *flags)

    return run


@pytest.mark.usefixtures("xla_engine")
@pytest.mark.parametrize(
    "config",
    [
        pytest.param(
            model("p:2,x:2 layers:p,batch:x", n_layer=4, split_slots=True, pipeline_interleave=2),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            taught(model("p:3,y:2 layers:p,heads:y,vocab:y", lora_rank=2), n_layer=3, n_embd=64),
            marks=pytest.mark.release,
        ),
        pytest.param(
            model("p:2,x:2 layers:p,batch:x", split_weights=True), marks=pytest.mark.release
        ),
    ],
)
def test_the_planned_state_is_what_a_device_is_given(config):
    lowered, _ = lower_training(config, make_mesh(config, config.layout_rules, ONE_PROCESS))
    held = sum(math.prod(x.shape) * x.dtype.size for x in lowered.reads if x.shape)
    for hardware in (gpu(), described(config, "cpu", None)[0]):
        planned = estimate(config, hardware)
        assert planned.weights + planned.slots == held


@pytest.mark.parametrize(("stages", "interleave"), [(2, 1), (4, 1), (4, 3), (3, 2)])
def test_stages_share_the_arithmetic_and_wait_as_the_formula_says(stages, interleave):
    staged = estimate(model(f"p:{stages} layers:p", pipeline_interleave=interleave, **ROW_BY_ROW))
    alone = estimate(model("p:1", **ROW_BY_ROW))
    assert staged.work.flops * stages == pytest.approx(alone.work.flops)
    assert staged.bubble == pytest.approx((stages - 1) / (24 * interleave + stages - 1))
    in_blocks = staged.work.flops - 6 * 24 * 16 * 32 * 37 / stages
    assert staged.idle.flops / (staged.idle.flops + in_blocks) == pytest.approx(staged.bubble)
    assert staged.seconds > staged.compute_seconds + staged.traffic_seconds
    assert (alone.bubble, alone.idle_seconds) == (None, 0)


def test_streams_travel_at_each_tick_and_the_tables_are_summed_once():
    config = model(pipeline_interleave=3, **ROW_BY_ROW)
    shared = sum(4 * x.size for name, x in weight_specs(config).items() if name[0] != "h")
    ticks, dealt = 3 * 24 + 3, 24 // 4 * 3
    alone = estimate(config)
    assert alone.work.sent == pytest.approx(2 * (ticks + dealt) * STREAM + 2 * shared * 3 / 4)
    assert alone.traffic_seconds == pytest.approx(
        alone.work.sent / gpu().bandwidth + 2 * (ticks + dealt) * gpu().latency
    )
    with_teacher = estimate(taught(config, n_layer=12, n_embd=64))
    assert with_teacher.work.sent - alone.work.sent == pytest.approx((ticks + dealt) * 2 * STREAM)


def test_streams_are_as_slow_as_the_link_that_the_stages_cross():
    def sending(mesh):
        config = model(f"{mesh} layers:p", **ROW_BY_ROW)
        planned = estimate(config, dataclasses.replace(slow_links(config, 4, 2), latency=0))
        return planned.work.sent / planned.traffic_seconds

    assert (sending("p:2,x:2"), sending("x:2,p:2")) == pytest.approx((1e9 / 2, gpu().bandwidth))


def test_activations_do_not_grow_with_the_microbatches():
    def activations(**keys):
        return estimate(model(recompute_grad=True, **ROW_BY_ROW | keys)).activations

    assert activations(train_batch_size=8) == activations(train_batch_size=32)
    # The first of 4 stages has room for 10 microbatches, and keeps the input of each of its blocks.
    assert activations(n_layer=16) - activations() == 10 * STREAM


@pytest.mark.usefixtures("xla_engine")
@pytest.mark.parametrize(("rate", "faster"), [("10M", "layers:x"), ("10G", "batch:x")])
def test_two_hosts_are_told_which_layout_suits_their_link(rate, faster, plan):
    flags = f"--hardware cpu-cluster --devices 2 --nodes 2 --flops 60G --network-bandwidth {rate}"
    keys = DEEP | {"mesh_shape": "x:2", "recompute_grad": True, "tokens_per_mb_per_replica": 252}
    seconds = {}
    for layout in ("layers:x", "batch:x"):
        own = json.loads(plan(keys | {"layout": layout}, *flags.split(), "--json")[1])["config"]
        seconds[layout] = own["step_seconds"]
        assert own["bubble"] == (pytest.approx(1 / 17) if layout == "layers:x" else None)
        assert own["hidden_seconds"] == 0
    assert min(seconds, key=seconds.get) == faster


def test_the_text_has_a_bubble_only_beside_a_pipeline(plan):
    keys = SMALL | ROW_BY_ROW | on_mesh("p:4 layers:p")
    times = plan(keys, "--hardware=gpu")[1].split("\n\n")[3].splitlines()
    assert times[1][: times[0].index("Bubble") + 6].endswith(" 11.1%")
    assert "Bubble" not in plan(keys | on_mesh("p:1"), "--hardware=gpu")[1]


@pytest.mark.parametrize(
    ("keys", "hardware", "message"),
    [
        ({"pipeline_interleave": 2}, "gpu", "Make that product 2 or 3 or 4 or 6 or 12"),
        ({"reversible": True}, "h100", 'this model is "reversible"'),
        ({}, "cpu-cluster", "Set GPTMESH_ENGINE=xla"),
    ],
)
def test_a_pipeline_that_cannot_train_is_refused(keys, hardware, message, plan, monkeypatch):
    monkeypatch.setenv("GPTMESH_ENGINE", "tensorflow")
    status, output, messages = plan(SMALL | on_mesh("p:4 layers:p") | keys, "--hardware", hardware)
    assert (status, output) == (2, "") and message in messages


def test_a_teacher_that_cannot_be_staged_is_refused_and_limits_the_search():
    with pytest.raises(InputError, match=r'"teacher".* its 6 layers are not 4 equal runs'):
        estimate(taught(model(), n_layer=6))
    with pytest.raises(InputError, match='Leave "layers" out'):  # No number suits both.
        estimate(taught(model(), n_layer=7))

    def chunks(config):
        ranked = search.best_layouts(config, gpu(), 4)
        return {x.config.shards("layers") * x.config.pipeline_interleave for x in ranked}

    assert 4 in chunks(model())
    assert chunks(taught(model(), n_layer=2)) == {1, 2}
    assert chunks(taught(model(), n_layer=4, share_parameters=True)) == {1}


def test_the_search_lays_stages_across_slow_links():
    config = small_config(**DEEP)
    best = search.best_layouts(config, slow_links(config, 4, 2), 4)[0].config
    assert (best.mesh_shape, best.layout) == ("stages:2,data:2", "layers:stages,batch:data")


def test_the_search_finds_the_fastest_microbatch_and_interleave():
    config, hardware = small_config(**DEEP), dataclasses.replace(gpu(), bandwidth=10e9)
    best, planner = search.best_layouts(config, hardware, 2)[0], Planner(config, hardware)
    every = (
        best.config.replace(tokens_per_mb_per_replica=63 * 2**power, pipeline_interleave=number)
        for power in range(7)
        for number in (1, 2, 4, 8)
    )
    assert best.seconds == min(planner.estimate(x).seconds for x in every)
    assert 1 < count_microbatches(best.config) < 64 and 1 < best.config.pipeline_interleave < 8


def test_a_pipeline_that_is_barely_faster_is_not_chosen():
    config, hardware = small_config(**DEEP), dataclasses.replace(gpu(), bandwidth=19e9)
    first, *others = search.best_layouts(config, hardware, 2)
    staged = next(x for x in others if x.bubble)
    assert first.bubble is None and staged.seconds < first.seconds


@pytest.mark.parametrize("name", ["xla", "tensorflow"])
def test_processors_get_a_pipeline_only_on_the_xla_engine(name, monkeypatch):
    monkeypatch.setenv("GPTMESH_ENGINE", name)
    monkeypatch.setattr(mesh_choice, "require_engine_can_run", lambda _: None)  # JAX may be absent.
    monkeypatch.setattr(mesh_choice, "find_cluster", lambda: Cluster(("a:1", "b:1")))
    config = small_config(**DEEP | {"train_batch_size": 7})
    own_mesh = config.replace(mesh_shape="x:2")
    for given, auto in ((config, None), (config, "mesh"), (own_mesh, "layout")):
        if name == "tensorflow" and given is config:
            with pytest.raises(InputError, match="no layout can use 2 devices"):
                mesh_choice.fit_for_training(given, auto)
        else:
            chosen = mesh_choice.fit_for_training(given, auto)
            assert chosen.shards("layers") == (2 if name == "xla" else 1)


@pytest.mark.usefixtures("xla_engine")
def test_the_advice_for_a_model_that_will_not_fit_may_be_a_pipeline():
    config = small_config(**DEEP | {"train_batch_size": 1} | on_mesh("x:1"))
    advice = search.how_to_fit(config, estimate(config, cpu_cluster(3 * 2**30)))
    assert "It fits on 4 processes" in advice and "layout=layers:stages" in advice


def test_a_choice_that_is_no_pipeline_leaves_no_idle_interleave(tmp_path):
    keys = SMALL | on_mesh("p:2 layers:p") | {"n_vocab": 37, "pipeline_interleave": 2}
    (path := tmp_path / "model.json").write_text(json.dumps(keys))
    config = read_config_values(str(path)).build()
    plain = next(x.config for x in search.best_layouts(config, gpu(), 2) if x.bubble is None)
    assert "pipeline_interleave=1" in search.flags(config, plain)
    given = join_to_train(read_config_values(str(path)), "mesh")[1]
    assert not list(keys_without_effect(given, plain))


@pytest.mark.parametrize("fix", ["--auto_layout", "--set mesh_shape=null --set layout=null"])
def test_a_runs_pipeline_is_refused_on_the_other_engine_unless_it_is_replaced(
    fix, tmp_path, cli, monkeypatch
):
    monkeypatch.setenv("GPTMESH_ENGINE", "tensorflow")
    config, text = write_run_inputs(tmp_path, n_layer=4, train_steps=1, eval_steps=0)
    gptmesh.train(config, text)
    run = tmp_path / "run"
    write_run_config(str(run), load_config(str(run)).replace(**on_mesh("p:2 layers:p")))
    status, _, message = cli("train", run, "--set", "train_steps=2")
    assert status == 2 and "Set GPTMESH_ENGINE=xla" in message
    assert cli("train", run, "--set", "train_steps=2", *fix.split())[0] == 0
