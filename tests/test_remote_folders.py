"""Remote folders, against an S3 server on this computer."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import types
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
from moto.s3.models import s3_backends
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

import gptmesh
from gptmesh import ownership, storage
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.errors import InputError
from gptmesh.runs import lock
from gptmesh.runs.checkpoint import write_checkpoint
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.runs.folder import claimed
from gptmesh.runs.journal import read_lines
from gptmesh.tokenizer import load_tokenizer
from tests.helpers import (
    TEXT,
    assert_same_bits,
    command,
    contents,
    small_config,
    stored_arrays,
    write_run_inputs,
)
from tests.processes import wait_until


@pytest.fixture(scope="module")
def server():
    """`before(method, path)` sees each request, and refuses it by returning true."""
    state, s3 = types.SimpleNamespace(), DomainDispatcherApplication(create_backend_app)
    one_at_a_time = threading.Lock()  # moto's objects are not safe between threads.

    def answer(request, start_response):
        with one_at_a_time:
            if state.before(request["REQUEST_METHOD"], request["PATH_INFO"]):
                start_response("403 Forbidden", [("Content-Length", "0")])
                return []
            return s3(request, start_response)

    listener = make_server("127.0.0.1", 0, answer, threaded=True)
    endpoint = f"http://127.0.0.1:{listener.server_port}"
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in {
            **{"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"},
            **{"AWS_ENDPOINT_URL": endpoint, "FSSPEC_S3_ENDPOINT_URL": endpoint},
            **{"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull},
            **{"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"},
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        # As another process would see the store.
        state.other = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        listener.shutdown()


@pytest.fixture
def bucket(server):
    server.before, name = lambda *_: False, f"s3://{uuid.uuid4().hex}"
    server.other.mkdir(name)
    return name


@pytest.fixture(params=["local", "s3", "memory", "file"])
def root(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    return str(tmp_path) if request.param == "local" else f"{request.param}://{tmp_path}"


def test_every_store_behaves_like_a_local_folder(root):
    folder = f"{root}/data"
    storage.make_dirs(f"{folder}/in [1]")
    for name in ("a.txt", "b::c.txt", "in [1]/d"):
        storage.append_bytes(f"{folder}/{name}", b"one")
    storage.append_bytes(f"{folder}/a.txt", b"two")
    storage.open_binary(f"{folder}/empty", "wb").close()
    assert storage.list_dir(f"{folder}/") == ["a.txt", "b::c.txt", "empty", "in [1]"]
    assert storage.list_dir(f"{folder}/a.txt") == storage.list_dir(f"{folder}/a") == []
    assert storage.glob(f"{folder}/*.txt") == [f"{folder}/a.txt", f"{folder}/b::c.txt"]
    assert storage.is_dir(folder) and not storage.is_dir(f"{folder}/empty")
    assert storage.size(f"{folder}/empty") == 0 < storage.modified_at(f"{folder}/empty")
    with storage.open_binary(f"{folder}/a.txt") as file:
        assert (file.seek(-2, os.SEEK_END), file.read(), file.read()) == (4, b"wo", b"")
    ownership.move(folder, f"{root}/moved")
    assert storage.read_bytes(f"{root}/moved/in [1]/d") == b"one" and not storage.exists(folder)
    for read in (storage.open_binary, storage.read_bytes, storage.size):
        with pytest.raises(FileNotFoundError) as raised:
            read(f"{folder}/a.txt")
        assert raised.value.filename == f"{folder}/a.txt"


def test_what_another_process_writes_and_removes_shows_at_once(bucket, server):
    server.other.call_s3("put_object", Bucket=bucket[5:], Key="run/")  # As the web console does.
    storage.write_bytes(f"{bucket}/run/a", b"")
    assert storage.list_dir(f"{bucket}/run") == ["a"] and not storage.exists(f"{bucket}/run/b")
    server.other.pipe_file(f"{bucket}/run/b", b"new")
    server.other.rm_file(f"{bucket}/run/a")
    assert storage.list_dir(f"{bucket}/run") == ["b"] and storage.size(f"{bucket}/run/b") == 3


@pytest.mark.slow
def test_a_forked_process_can_use_the_store(bucket):
    script = """
import os, signal, sys
from gptmesh import storage
storage.write_bytes(sys.argv[1], b"parent")
if os.fork():
    os.wait()
else:
    signal.alarm(120)
    storage.append_bytes(sys.argv[1], b", child")
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script, f"{bucket}/a"], check=True)
    assert storage.read_bytes(f"{bucket}/a") == b"parent, child"


def test_a_record_takes_one_small_request_and_a_whole_file_few(bucket, monkeypatch):
    content, ranges = np.random.default_rng(0).bytes(1 << 22), []
    storage.write_bytes(f"{bucket}/a", content)
    fetch = fsspec.spec.AbstractBufferedFile._fetch_range
    monkeypatch.setattr(
        fsspec.spec.AbstractBufferedFile,
        "_fetch_range",
        lambda file, start, end: ranges.append(end - start) or fetch(file, start, end),
    )
    with storage.open_binary(f"{bucket}/a") as file:
        file.seek(99)
        assert file.read(12) + file.read(9000) == content[99:9111]
    assert len(ranges) == 1 and ranges[0] < 200_000
    with storage.open_binary(f"{bucket}/a") as file:
        assert b"".join(iter(lambda: file.read(1000), b"")) == content
    assert len(ranges) < 12


def test_a_failure_is_one_message_and_never_a_missing_file(bucket, server, cli, tmp_path):
    config, text = write_run_inputs(tmp_path, model_path="s3://mistyped/run")
    status, _, errors = cli("train", config, "--data", text)
    assert status == 2 and "s3://mistyped/run" in errors and "bucket does not exist" in errors
    assert not server.other.exists("mistyped")
    server.before = lambda *_: True
    for ask in (storage.exists, storage.is_dir, storage.list_dir, storage.open_binary):
        with pytest.raises(PermissionError, match=f"{bucket}/run"):
            ask(f"{bucket}/run")
    with pytest.raises(PermissionError), storage.open_binary(f"{bucket}/a", "wb") as file:
        file.write(b"lost")


@pytest.mark.parametrize(("scheme", "extra"), [("s3", "s3"), ("gs", "gcs")])
def test_a_missing_package_or_an_unknown_scheme_is_named(scheme, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, f"{extra}fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, scheme, raising=False)
    with pytest.raises(InputError, match=rf"pip install 'gptmesh\[{extra}\]'"):
        storage.exists(f"{scheme}://a/b")
    with pytest.raises(OSError, match="not known: nosuch"):
        storage.exists("nosuch://a/b")


def test_a_local_name_means_what_it_does_to_the_operating_system(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("~", "file:a"):
        storage.make_dirs(name)
    assert storage.list_dir(".") == sorted(os.listdir()) == ["file:a", "~"]
    assert not storage.exists("") and storage.list_dir("") == []


def test_of_two_that_both_found_the_folder_free_at_most_one_gets_it(bucket, monkeypatch):
    """The second writes its lease only once the first has checked again and begun."""
    write, entered, both_looked = storage.write_json, [], threading.Barrier(2, timeout=120)

    def write_in_turn(path, lease):
        if both_looked.wait():
            wait_until(lambda: entered)
        write(path, lease)

    monkeypatch.setattr(storage, "write_json", write_in_turn)
    with contextlib.ExitStack() as held, ThreadPoolExecutor(2) as pool:

        def contend():
            entered.append(held.enter_context(lock.locked(f"{bucket}/run")))

        outcomes = [future.exception() for future in [pool.submit(contend) for _ in range(2)]]
        assert {type(outcome) for outcome in outcomes} == {type(None), lock.FolderInUse}
        assert lock.is_locked(f"{bucket}/run")
    assert storage.list_dir(f"{bucket}/run") == []


ELSEWHERE = f"lease-{'0' * 32}.json", {"space": "elsewhere", "pid": 2**30, "until": 2**40}


def test_a_lease_from_elsewhere_holds_until_it_runs_out(bucket):
    path, lease = f"{bucket}/{ELSEWHERE[0]}", ELSEWHERE[1]
    storage.write_json(path, lease)
    with pytest.raises(lock.FolderInUse, match="try again in"), lock.locked(bucket):
        pass
    storage.write_json(path, lease | {"until": 1})
    with lock.locked(bucket):
        assert not storage.exists(path)


def test_an_upload_that_began_before_the_lease_was_lost_is_never_stored(bucket, server):
    with lock.locked(f"{bucket}/run"):
        file = storage.open_binary(f"{bucket}/run/arrays", "wb")
        file.write(b"stale")
        server.other.rm_file(server.other.ls(f"{bucket}/run")[0])
        with pytest.raises(gptmesh.RunError, match="taken over"):
            file.close()
    del file
    assert storage.list_dir(f"{bucket}/run") == []


def test_a_jobs_other_processes_write_only_while_the_chiefs_lease_is_there(tmp_path):
    folder = f"file://{tmp_path}"
    with lock.locked(folder):
        lease = lock.held_leases.get(folder)
    assert lease and lock.held_leases.get(folder) is None
    with lock.under_lease(folder, lease), pytest.raises(gptmesh.RunError, match="taken over"):
        storage.open_binary(f"{folder}/arrays-1.bin", "wb")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(("step", "other_has_ended"), [(2, False), (4, True)])
def test_a_trainer_whose_lease_is_taken_over_writes_no_more(
    step, other_has_ended, tmp_path, uncompiled
):
    run, left = tmp_path / "run", []

    class TakeOver(gptmesh.Hook):
        def after_step(self, state):
            if state.step == step:
                next(run.glob("lease-*")).unlink()
                if not other_has_ended:
                    (run / ELSEWHERE[0]).write_text(json.dumps(ELSEWHERE[1]))
                left.append(contents(run))

    with pytest.raises(gptmesh.RunError, match="another process has taken over"):
        gptmesh.train(*write_run_inputs(tmp_path), hooks=[TakeOver()], model_path=f"file://{run}")
    assert [contents(run)] == left


@pytest.mark.slow
def test_after_any_request_a_checkpoint_with_a_manifest_is_whole(bucket, server):
    """A kill leaves the store as it was after some request: of saving, pruning or --new."""
    run, states, tokenizer = f"{bucket}/run", [], load_tokenizer("bytes")
    objects = s3_backends["123456789012"]["aws"].buckets[bucket[5:]].keys

    def record(*_):
        state = {name: objects[name].value for name in objects if "/step-" in name}
        states.extend([state] if [state] != states[-1:] else [])

    server.before, checkpoints = record, Checkpoints(run)
    storage.write_json(f"{run}/config.json", {"format_version": 1})
    for step in (1, 2, 2):
        pieces = [("w", (slice(0, 2),), np.full(2, len(states), np.float32))]
        keys = {"step": step, "config": small_config(), "tokenizer": tokenizer, "memory": {}}
        write_checkpoint(checkpoints.path(step), pieces, **keys)
        checkpoints.prune(step, keep=1)
    with pytest.raises(KeyboardInterrupt), claimed(run, new=True, keep_text=False):
        assert Checkpoints(f"{run}.old-1").steps() == [2] and not checkpoints.steps()
        raise KeyboardInterrupt
    assert checkpoints.steps() == [2] and not storage.exists(f"{run}.old-1")

    assert len(states) > 25
    for number, state in enumerate(states):
        for name, content in state.items():
            storage.write_bytes(f"memory://{bucket[5:]}/{number}/{name}", content)
        for name in ("run", "run.old-1"):
            left = Checkpoints(f"memory://{bucket[5:]}/{number}/{name}")
            for step in left.steps():
                left.verified(step, ONE_PROCESS)


def test_a_killed_new_can_be_repeated(short_run, tmp_path, monkeypatch):
    run, delete, left = f"memory://{tmp_path.name}/run", storage.delete_file, []

    def keep_a_copy_first(path):
        if path.startswith(f"{run}/"):
            left.append(f"memory://{tmp_path.name}/{len(left)}")
            storage.copy(run, left[-1])
        delete(path)

    storage.copy(str(short_run), run)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "delete_file", keep_a_copy_first)
        with claimed(run, new=True, keep_text=False):
            pass
    monkeypatch.setattr(lock, "_is_running", lambda pid: False)
    assert len(left) > 15
    for folder in left:
        with claimed(folder, new=True, keep_text=False):
            assert not storage.exists(f"{folder}/config.json")


def test_new_does_not_move_a_run_into_another_bucket(bucket):
    storage.write_json(f"{bucket}/config.json", {"format_version": 1})
    storage.write_bytes(f"{bucket}/checkpoints/step-1/arrays-0.bin", b"")
    with pytest.raises(InputError, match="whole bucket"), claimed(bucket, True, False):
        pass


@pytest.mark.slow
def test_a_run_with_remote_data_is_killed_and_resumes_bit_for_bit(bucket, server, tmp_path, cli):
    run, data = f"{bucket}/run", f"{bucket}/data/*.txt"
    storage.write_bytes(f"{bucket}/data/cats.txt", TEXT.encode())
    config, text = write_run_inputs(tmp_path, train_steps=12, res_dropout=0.1)
    arguments = ["train", config, "--data", data, "--set", f"model_path={run}"]
    reached, stopped = threading.Event(), threading.Event()

    def stall(method, path):
        """The arrays of step 8 are stored by then."""
        if method == "PUT" and path.endswith("/checkpoints/step-8/manifest.json"):
            reached.set()
            return stopped.wait(600)

    server.before = stall
    with subprocess.Popen(command(*arguments)) as trainer, contextlib.ExitStack() as at_last:
        at_last.callback(trainer.kill)
        wait_until(lambda: reached.is_set() or trainer.poll() is not None)
        trainer.send_signal(signal.SIGSTOP)
        server.before = lambda *_: False
        stopped.set()
        status, _, errors = cli(*arguments)
    assert trainer.returncode == -signal.SIGKILL
    assert status == 2 and "another process is writing here" in errors
    assert (Checkpoints(run).steps()[-1], Checkpoints(run).begun_steps()[-1]) == (4, 8)

    status, _, errors = cli(*arguments)
    assert status == 0 and "warning" not in errors, errors
    gptmesh.train(config, text)
    assert_same_bits(stored_arrays(run), stored_arrays(tmp_path / "run"))
    ours, unbroken = (
        [(line["step"], line["loss"]) for line in read_lines(f"{folder}/metrics.jsonl")]
        for folder in (run, tmp_path / "run")
    )
    assert ours == unbroken
