"""The `xla` engine in two processes. They are on two hosts, which a third one scans."""

import atexit
import collections
import contextlib
import importlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import gptmesh
from gptmesh.cli.main import run_command
from gptmesh.cluster import liveness
from gptmesh.cluster.launcher import local_clusters
from gptmesh.cluster.members import Cluster, find_cluster
from gptmesh.runs.checkpoints import Checkpoints
from tests.cluster.test_hosts import MEMBERS, OVER_IPV4, OVER_IPV6, ScannedHosts, set_link
from tests.helpers import (
    DROPOUT,
    EXPERTS,
    StopAt,
    assert_all_close,
    assert_same_bits,
    logged,
    on_mesh,
    small_config,
    stored_arrays,
    write_run_inputs,
)
from tests.processes import (
    PATIENCE,
    InRank,
    calling,
    forked_ranks,
    outcomes,
    record,
    require_private_network,
    run_privately,
    wait_until,
)
from tests.sizes import sized

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("uncompiled")]

KEYS = {"eval_steps": 0, "steps_per_checkpoint": 2, "epsilon": 1e-6, "lr": 0.004}
SPLIT = on_mesh("x:2,y:2 batch:x,heads:y") | {"split_slots": True}
ZERO = on_mesh("x:2 batch:x") | {"split_slots": True}
FSDP = on_mesh("x:2 batch:x") | {"split_weights": True}
# By mesh: the keys that only a pipeline gets, and those that the native engine gets too.
PIPELINES = {
    "p:2 layers:p": ({"pipeline_interleave": 2}, {"n_layer": 4, "res_dropout": 0.1}),
    "x:2,p:3 batch:x,layers:p": ({"split_slots": True}, {"n_layer": 3, **DROPOUT}),
    "y:2,p:3 layers:p,heads:y,vocab:y": (
        {"pipeline_interleave": 2},
        {"n_layer": 6, "no_weight_tie": True, "recompute_grad": True},
    ),
    "p:4 layers:p": ({}, {"n_layer": 8, "gradient_clipping": 0.5, "recompute_grad": True}),
    "p:4,x:2 layers:p,batch:x": (
        {"pipeline_interleave": 2, "split_slots": True},
        {"n_layer": 8, **DROPOUT},
    ),
}
SHORT_PIPELINE, *LONG_PIPELINES = PIPELINES
# The last round of microbatches is not full, with 3 stages or 4.
PIPELINE_RUN = {"train_batch_size": 10, "train_steps": 4, "log_grads": True}
# Nothing listens there, so a job that used it would not start.
PROXIES = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], "http://127.0.0.1:9")
ONE_HOST = "10.9.0.1:2222", "10.9.0.1:2223"
OUTAGE_SECONDS, COMPILING_SECONDS = 45, 70


def train(folder, name, *hooks, **keys):
    config, text = folder / "model.json", folder / "text.txt"
    return gptmesh.train(config, text, hooks=hooks, model_path=folder / name, **keys)


def greedy_sample(run, **keys):
    with contextlib.closing(gptmesh.load(run, **keys)) as model:
        [sample] = model.generate("The", max_tokens=8, temperature=0, logprobs=True)
    return [*sample.tokens, *sample.logprobs]


def metrics_of(run, **keys):
    with contextlib.closing(gptmesh.load(run, **keys)) as model:
        return model.evaluate(run.parent / "text.txt")


def train_pipeline(folder, name, mesh, *hooks):
    own, shared = PIPELINES[mesh]
    train(folder, name, *hooks, **PIPELINE_RUN | shared | on_mesh(mesh) | own)


def use_pipeline(folder, mesh):
    train_pipeline(folder, "pipeline", mesh)
    keys = on_mesh(mesh) | {"pipeline_interleave": PIPELINES[mesh][0].get("pipeline_interleave", 1)}
    record(folder, "staged sample", lambda: greedy_sample(folder / "pipeline", **keys))
    record(folder, "staged metrics", lambda: metrics_of(folder / "pipeline", **keys))


def before_call(rank, owner, method, number, action):
    """In that rank, `action` comes before that call of an object of `pjrt/devices.py`."""
    from gptmesh.pjrt import devices

    owner, calls = getattr(devices, owner), collections.Counter()
    usual = getattr(owner, method)

    def call(self, *arguments):
        calls[self] += 1
        if (find_cluster().index, calls[self]) == (rank, number):
            setattr(owner, method, usual)
            action()
        return usual(self, *arguments)

    setattr(owner, method, call)


def send(number):
    return lambda *_: os.kill(os.getpid(), number)


def die_while_the_other_waits():
    time.sleep(1)
    send(signal.SIGKILL)()


@contextlib.contextmanager
def job(function, folder, *arguments, hosts=None, addresses=OVER_IPV4):
    """Notes each rank's exit status and all that it prints, under the function's name."""
    name = "-".join([function.__name__, *map(str, arguments)])

    def run():
        rank = find_cluster().index
        if hosts:
            hosts.enter(0 if addresses == ONE_HOST else rank)
        os.environ.update(PROXIES, GPTMESH_ENGINE="xla")
        for descriptor in (1, 2):
            path = folder / f"{name}.{rank}.{descriptor}"
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
        status = run_command(lambda: function(folder, *arguments) and None)
        atexit._run_exitfuncs()  # A forked process would skip JAX's.
        sys.exit(status)

    clusters = [Cluster(addresses, rank) for rank in MEMBERS] if hosts else local_clusters(2)
    importlib.import_module("jax")  # Once for all the ranks.
    with forked_ranks(clusters, run) as ranks:
        yield ranks
        statuses = [rank.join(PATIENCE) or rank.exitcode for rank in ranks]
    (folder / f"{name}.json").write_text(json.dumps(statuses))


def run_job(*arguments, **options):
    with job(*arguments, **options):
        pass


def ending(folder, name):
    """The ranks' exit statuses, and what each printed besides the progress of training."""
    assert [(folder / f"{name}.{rank}.1").read_text() for rank in MEMBERS] == ["", ""]
    errors = [(folder / f"{name}.{rank}.2").read_text() for rank in MEMBERS]
    assert not any("Traceback" in text for text in errors), errors
    told = [[x for x in text.splitlines() if x.startswith("error")] for text in errors]
    assert all(
        text.endswith("\n".join(x) + "\n") for text, x in zip(errors, told, strict=True) if x
    )
    return json.loads((folder / f"{name}.json").read_text()), told


def in_own_network(function, *arguments):
    require_private_network()
    result = run_privately(calling(function, *arguments))
    assert result.returncode == 0, result.stderr


def assert_same_losses(run, expected):
    first = logged(expected, "train")[0]
    for name in (name for name in first if name.startswith(("loss", "grad_norm"))):
        found, wanted = ([x[name] for x in logged(r, "train")] for r in (run, expected))
        assert found == pytest.approx(wanted, abs=1e-4), name
    assert_all_close(stored_arrays(run), stored_arrays(expected), rtol=0, atol=1e-4)


def pause_for_the_scan(folder):
    def wait(_):
        (folder / "training").touch()
        wait_until((folder / "scanned").exists)

    return InRank(0, 3, wait)


def scan(hosts, folder, ranks, members=MEMBERS):
    wait_until(lambda: (folder / "training").exists() or not ranks[0].is_alive())
    listed = [hosts.call(x, subprocess.check_output, ["ss", "-Hltn"], text=True) for x in members]
    ports = {host: hosts.open_ports(host) for host in members}
    found = {
        "listening": [sorted({x.split()[3] for x in text.splitlines()}) for text in listed],
        "reached": [x for host in members for x in hosts.reached(host, ports[host])],
    }
    found["reached"] += hosts.reached_by_another_user(sorted(set().union(*ports.values())))
    (folder / "scanned").write_text(json.dumps(found))


def chief_dies_in_a_step(folder):
    before_call(0, "Executable", "__call__", 5, die_while_the_other_waits)
    train(folder, "killed", pause_for_the_scan(folder), **ZERO)


def resume_and_be_stopped(folder):
    signal.signal(
        signal.SIGTERM, lambda *_: None
    )  # `train` passes the signal on when it has saved.
    result = train(folder, "resumed", InRank(1, 5, send(signal.SIGTERM)), **ZERO)
    record(folder, "stopped", lambda: [result.step, result.signal])
    record(folder, "sample", lambda: greedy_sample(folder / "resumed"))
    use_pipeline(folder, SHORT_PIPELINE)  # A job of its own would take longer.


def use_jax_first(folder):
    import jax

    if find_cluster().index:
        jax.devices()
    train(folder, "refused", **ZERO)


def run_short_jobs(folder):
    folder = Path(folder)
    with contextlib.ExitStack() as stack:
        hosts = ScannedHosts(stack, len(MEMBERS) + 1)
        with job(chief_dies_in_a_step, folder, hosts=hosts) as ranks:
            scan(hosts, folder, ranks)
    shutil.copytree(folder / "killed", folder / "resumed")
    shutil.rmtree(folder / "resumed/checkpoints/step-6")
    run_job(resume_and_be_stopped, folder)
    run_job(use_jax_first, folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, uncompiled):
    pytest.importorskip("jax")
    folder = tmp_path_factory.mktemp("xla")
    write_run_inputs(folder, **KEYS)
    train(folder, "native")
    train(folder, "killed", StopAt(2))
    in_own_network(run_short_jobs, folder)
    return folder


def test_a_run_moves_to_two_xla_processes_and_back_with_the_same_losses(folder):
    shutil.copytree(folder / "resumed", folder / "moved back")
    assert train(folder, "moved back").steps_taken == 2
    assert_same_losses(folder / "moved back", folder / "native")


def test_a_killed_job_resumes_bit_for_bit(folder):
    assert_same_bits(stored_arrays(folder / "resumed"), stored_arrays(folder / "killed"))


def test_a_job_that_has_trained_samples_the_native_engines_tokens(folder):
    expected = pytest.approx(greedy_sample(folder / "resumed"), abs=1e-4)
    assert outcomes(folder, "sample") == [expected] * 2


def test_the_chiefs_death_ends_the_other_with_one_message(folder):
    statuses, [_, [message]] = ending(folder, "chief_dies_in_a_step")
    assert statuses == [-signal.SIGKILL, 1] and "(10.9.0.1:2222), has ended" in message


def test_a_signal_to_one_rank_makes_all_save_and_stop(folder):
    assert outcomes(folder, "stopped") == [[6, signal.SIGTERM]] * 2
    assert ending(folder, "resume_and_be_stopped") == ([0, 0], [[], []])


def test_neither_a_third_host_nor_another_user_reaches_any_port(folder):
    found = json.loads((folder / "scanned").read_text())
    # Each has TensorFlow's and Gloo's, and the chief has the coordination service's.
    assert [len(x) for x in found["listening"]] == [3, 2] and found["reached"] == []


def test_a_process_that_has_used_jax_is_told_so(folder):
    statuses, [[first], [second]] = ending(folder, "use_jax_first")
    assert statuses == [2, 2] and first == second and "process 1 has used JAX already" in first


def use_pipeline_and_die(folder, mesh):
    use_pipeline(folder, mesh)
    before_call(1, "Executable", "__call__", 4, die_while_the_other_waits)
    train_pipeline(folder, "killed", mesh)


def run_pipeline_jobs(folder, mesh):
    folder = Path(folder)
    run_job(use_pipeline_and_die, folder, mesh)
    assert Checkpoints(str(folder / "killed")).steps() == [2]
    run_job(train_pipeline, folder, "killed", mesh)


@pytest.fixture(scope="module")
def staged(request, tmp_path_factory):
    """A folder in which two processes have used a pipeline, beside the same run on one device."""
    if request.param == SHORT_PIPELINE:
        folder = request.getfixturevalue("folder")
    else:
        write_run_inputs(folder := tmp_path_factory.mktemp("pipeline"), **KEYS)
        in_own_network(run_pipeline_jobs, folder, request.param)
    train(folder, "one device", **PIPELINE_RUN | PIPELINES[request.param][1])
    return folder


every_pipeline = pytest.mark.parametrize(
    "staged", sized([SHORT_PIPELINE], release=LONG_PIPELINES), indirect=True
)


@every_pipeline
def test_a_pipeline_gives_one_devices_losses_norms_and_checkpoint(staged):
    assert_same_losses(staged / "pipeline", staged / "one device")


@every_pipeline
def test_a_pipeline_scores_and_samples_as_the_native_engine_does_from_its_checkpoint(staged):
    for name, use in {"staged sample": greedy_sample, "staged metrics": metrics_of}.items():
        expected = use(staged / "pipeline", **on_mesh("all:1"))
        assert outcomes(staged, name) == [pytest.approx(expected, rel=1e-5, abs=1e-4)] * 2


@pytest.mark.parametrize("staged", sized(release=LONG_PIPELINES), indirect=True)
def test_a_killed_pipeline_resumes_bit_for_bit(staged):
    assert_same_bits(stored_arrays(staged / "killed"), stored_arrays(staged / "pipeline"))


# By the number of devices, which is one throughout a job.
LAYOUTS = {
    4: [
        "x:4 batch:x",
        "x:2,y:2 batch:x,heads:y,vocab:y",
        "x:2,y:2 batch:y,embd:x",
        "x:2,y:2 heads:x,intermediate_expanded:x,vocab:y",
        "x:2,y:2 sequence:x,batch:y",
        "p:2,x:2 layers:p,batch:x",
        "p:2,y:2 layers:p,experts:y",
        "p:4 layers:p",
    ],
    6: ["x:2,p:3 batch:x,layers:p"],
    16: ["x:2,y:2,z:4 heads:x,vocab:y,batch:z"],
}


def combination(layout):
    """The keys of the mesh, and those that the native engine gets too."""
    choose = random.Random(layout).choice
    splits = [{"split_slots": True}, {"split_weights": True}] if "batch" in layout else []
    mesh, keys = (
        on_mesh(layout) | choose([{}, *splits]),
        {
            "n_layer": choose([1, 3]),
            "train_batch_size": 8,
            "train_steps": 4,
            "recompute_grad": choose([False, True]),
            "tokens_per_mb_per_replica": choose([None, 16]),
            "gradient_clipping": choose([None, 0.5]),
        },
    )
    if "layers" in layout:
        mesh["pipeline_interleave"] = choose([1, 2])
        keys["n_layer"] = small_config(**mesh).shards("layers") * mesh["pipeline_interleave"]
        keys |= {"mask_documents": choose([False, True])} | choose([{}, {"lora_rank": 2}])
        keys |= EXPERTS | {"moe_layers": [*range(keys["n_layer"])]} if "experts" in layout else {}
    return mesh, keys


def train_combinations(folder, size):
    for number, (mesh, keys) in enumerate(map(combination, LAYOUTS[size])):
        train(folder, f"xla-{number}", **mesh | keys)


def run_combinations(folder, size):
    run_job(train_combinations, Path(folder), int(size))


@pytest.mark.release
@pytest.mark.parametrize("size", LAYOUTS)
def test_layouts_and_options_give_the_native_engines_losses(size, tmp_path):
    write_run_inputs(tmp_path, **KEYS | DROPOUT)
    in_own_network(run_combinations, tmp_path, size)
    assert ending(tmp_path, f"train_combinations-{size}") == ([0, 0], [[], []])
    for number, (_, keys) in enumerate(map(combination, LAYOUTS[size])):
        train(tmp_path, f"native-{number}", **keys)
        assert_same_losses(tmp_path / f"xla-{number}", tmp_path / f"native-{number}")


def cut_the_link_for_a_while():
    time.sleep(1)  # The chief is then in the step.
    set_link("down")
    threading.Timer(OUTAGE_SECONDS, set_link, ["up"]).start()


def be_slow(folder):
    before_call(1, "Devices", "compile", 1, lambda: time.sleep(COMPILING_SECONDS))
    before_call(1, "Executable", "__call__", 3, cut_the_link_for_a_while)
    train(folder, "slow", InRank(0, 5, send(signal.SIGUSR1)), **FSDP)


def be_late(folder):
    before_call(0, "Executable", "__call__", 1, lambda: time.sleep(OUTAGE_SECONDS))
    train(folder, "late", n_layer=2, train_steps=2, **on_mesh("p:2,x:2 layers:p,batch:x"))


def lose_the_link(folder):
    liveness.SILENCE_SECONDS = 4
    before_call(1, "Executable", "__call__", 3, lambda: set_link("down"))
    train(folder, "lost", **FSDP)


def worker_dies(folder, when):
    if when == "compiling":
        before_call(0, "Devices", "compile", 1, lambda: time.sleep(PATIENCE))
        before_call(1, "Devices", "compile", 1, die_while_the_other_waits)
    else:
        before_call(1, "Executable", "__call__", int(when), die_while_the_other_waits)
    train(folder, f"died-{when}", **SPLIT)


def on_one_host(folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    train(folder, "one host", pause_for_the_scan(folder), InRank(1, 3, send(signal.SIGINT)), **FSDP)


DEATHS = ("compiling", "1", "3")


def run_mishaps(folder):
    folder = Path(folder)
    with contextlib.ExitStack() as stack:
        hosts = ScannedHosts(stack, len(MEMBERS) + 1)
        with job(on_one_host, folder, hosts=hosts, addresses=ONE_HOST) as ranks:
            scan(hosts, folder, ranks, [0])
        run_job(be_slow, folder, hosts=hosts, addresses=OVER_IPV6)
        run_job(lose_the_link, folder, hosts=hosts)
    run_job(be_late, folder)
    for when in DEATHS:
        run_job(worker_dies, folder, when)


@pytest.fixture(scope="module")
def mishaps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mishaps")
    write_run_inputs(folder, **KEYS | {"steps_per_checkpoint": 100})
    in_own_network(run_mishaps, folder)
    return folder


@pytest.mark.release
def test_a_job_outlasts_a_slow_compiler_and_an_outage_of_45_seconds(mishaps):
    assert ending(mishaps, "be_slow") == ([-signal.SIGUSR1] * 2, [[], []])
    assert Checkpoints(str(mishaps / "slow")).steps() == [6]


@pytest.mark.release
def test_a_stage_waits_45_seconds_for_its_first_stream(mishaps):
    assert ending(mishaps, "be_late") == ([0, 0], [[], []])


@pytest.mark.release
def test_a_lost_link_ends_both(mishaps):
    statuses, told = ending(mishaps, "lose_the_link")
    assert statuses == [1, 1] and all("network is down" in message for [message] in told)


@pytest.mark.release
@pytest.mark.parametrize("when", DEATHS)
def test_a_workers_death_ends_the_chief_with_one_message(mishaps, when):
    statuses, [[message], _] = ending(mishaps, f"worker_dies-{when}")
    assert statuses == [1, -signal.SIGKILL] and message.startswith("error: process 1 ")


@pytest.mark.release
def test_on_one_host_jax_listens_on_loopback_alone(mishaps):
    found = json.loads((mishaps / "scanned").read_text())
    of_jax = [x for x in found["listening"][0] if not x.endswith((":2222", ":2223"))]
    assert len(of_jax) == 3 and all("127.0.0.1" in x for x in of_jax) and found["reached"] == []
    assert ending(mishaps, "on_one_host") == ([128 + signal.SIGINT] * 2, [[], []])
    assert Checkpoints(str(mishaps / "one host")).steps() == [4]
