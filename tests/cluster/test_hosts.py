"""Jobs on several hosts. Each host is a network namespace, on a bridge that leads nowhere else."""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gptmesh
from benchmarks.hosts import Hosts, addresses_of, ip
from gptmesh.cluster import liveness
from gptmesh.cluster.members import Cluster, find_cluster
from gptmesh.runs import folder as run_folder
from gptmesh.runs.checkpoints import Checkpoints
from tests.helpers import TEXT, command, logged, on_mesh, write_run_inputs
from tests.processes import (
    PATIENCE,
    InRank,
    calling,
    forked_ranks,
    outcomes,
    record,
    require_private_network,
    run_privately,
    wait_for_success,
    wait_until,
)

pytestmark = pytest.mark.slow

MESH = on_mesh("x:2 batch:x")
MEMBERS, OUTSIDER = (0, 1), 2
OVER_IPV4, OVER_IPV6 = ("10.9.0.1:2222", "10.9.0.2:2222"), ("[fd09::1]:2222", "[fd09::2]:2222")
OUTAGE_SECONDS = 22


class ScannedHosts(Hosts):
    def job(self, addresses, function, folder):
        def on_own_host():
            self.enter(find_cluster().index)
            function(folder)

        return forked_ranks([Cluster(addresses, rank) for rank in MEMBERS], on_own_host)

    def open_ports(self, host):
        """All that any process on the host listens on, with TCP or UDP."""
        lines = self.call(host, subprocess.check_output, ["ss", "-Hltun"], text=True).splitlines()
        return sorted({int(line.split()[4].rpartition(":")[2]) for line in lines})

    def reached(self, host, ports):
        """The host's addresses and ports that the outsider can connect to."""
        targets = [(address, port) for address in addresses_of(host) for port in ports]
        return self.call(OUTSIDER, lambda: list(filter(connects, targets)))

    def reached_by_another_user(self, ports):
        """From each member host, through loopback and through either host's addresses."""
        names = ["127.0.0.1", "::1", *(x for host in MEMBERS for x in addresses_of(host))]
        targets = [f"/dev/tcp/{name}/{port}" for name in names for port in ports]
        # TCP's second try, which the job's own connections get through on, comes after a second.
        script = 'for x; do (timeout 2.5 bash -c ": <$x" 2>/dev/null && echo "$x") & done; wait'
        # Only root can be another user. To the guard, any process outside the job is the same.
        is_root = Path("/proc/self/uid_map").read_text().split()[2] != "1"
        nobody = {"user": 65534, "group": 65534, "extra_groups": []} if is_root else {}
        options = {"stdout": subprocess.PIPE, "text": True, "cwd": "/", **nobody}
        tries = [
            self.call(host, subprocess.Popen, ["bash", "-c", script, "-", *targets], **options)
            for host in MEMBERS
        ]
        return [line for process in tries for line in process.communicate()[0].split()]


def connects(target):
    with contextlib.suppress(OSError), socket.create_connection(target, 1):
        return True
    return False


def knock(hosts, stop, opened):
    """Tries the job's ports from outside, hundreds of times a second."""
    hosts.enter(OUTSIDER)
    while not stop.is_set():
        for address in (x for host in MEMBERS for x in addresses_of(host)):
            with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as client:
                client.setblocking(False)
                client.connect_ex((address, 2222))
                select.select([], [client], [], 0.002)
                with contextlib.suppress(OSError):
                    opened.add(client.getpeername()[0])
        time.sleep(0.005)


def train(folder, name, *hooks, **keys):
    config, text = folder / "model.json", folder / "text.txt"
    gptmesh.train(config, text, hooks=hooks, **{"model_path": folder / name} | keys)


def set_link(state):
    """Only rank 1 calls this. Taking a link down also removes its IPv6 address."""
    ip(f"link set eth0 {state}")
    if state == "up":
        ip(f"address add {addresses_of(1)[1]}/64 dev eth0 nodad")


def cut_the_link_for_a_while(_):
    time.sleep(1)  # The chief goes on to ask for our data, so the outage catches a reply midway.
    set_link("down")
    threading.Timer(OUTAGE_SECONDS, set_link, ["up"]).start()


def wait_for_the_scan(folder):
    (folder / "training").touch()
    wait_until((folder / "scanned").exists)


def work_on_two_hosts(folder):
    scan = InRank(0, 1, lambda _: wait_for_the_scan(folder))
    outage = InRank(1, 3, cut_the_link_for_a_while)
    record(folder, "trained", lambda: train(folder, "two", scan, outage, **MESH))
    # From here on, a relative path leads to each host's own disk.
    os.chdir(folder / f"disk{find_cluster().index}")
    run_folder.SHARING_SECONDS = 0.5
    longer = MESH | {"train_steps": 12}
    cases = {
        "new folders": lambda: train(folder, "", model_path="new", **MESH),
        "copied folders": lambda: train(folder, "", model_path="copy", **longer),
        "linked subfolder": lambda: train(folder, "linked", **MESH),
        "other weights": lambda: gptmesh.load("other").close(),
        "other source": lambda: train(folder, "tuned", init_from=str(folder / "own"), **MESH),
        "other text": lambda: gptmesh.load("copy").score(["the cat", "the dog"][rank]),
    }
    rank = find_cluster().index
    for name, action in cases.items():
        record(folder, name, action)


def lose_the_link(folder):
    liveness.SILENCE_SECONDS = 4
    os.dup2(os.open(folder / f"lost-{find_cluster().index}", os.O_WRONLY | os.O_CREAT), 2)
    train(folder, "lost", InRank(1, 2, lambda _: set_link("down")), **MESH)


def scan_under_tf_config(hosts, folder):
    stop, opened = threading.Event(), set()
    with (
        hosts.job(OVER_IPV4, work_on_two_hosts, folder) as ranks,
        ThreadPoolExecutor(1) as outsider,
    ):
        knocking = outsider.submit(knock, hosts, stop, opened)
        try:
            wait_until(lambda: (folder / "training").exists() or not ranks[0].is_alive())
        finally:
            stop.set()
        knocking.result()
        ports = [hosts.open_ports(host) for host in MEMBERS]
        reached = [x for host in MEMBERS for x in hosts.reached(host, ports[host])]
        from_inside = hosts.reached_by_another_user(ports[0])
        (folder / "scanned").touch()
        wait_for_success(ranks)
    return {"ports": ports, "reached": [*reached, *opened], "from inside": from_inside}


def scan_under_launch(hosts, folder):
    """Then the terminal closes: nothing reads the output any more, and SIGHUP comes."""
    keys = [f"--set=model_path={folder}/launched", "--set=train_steps=100000"]
    keys += ["--set=steps_per_checkpoint=100000", "--set=mesh_shape=null"]
    train = ("train", folder / "model.json", "--data", folder / "text.txt", *keys)
    # With no capabilities, like an ordinary user.
    launch = ["setpriv", "--bounding-set=-all", *command("launch", "--processes", 2, *train)]
    launcher = hosts.call(0, subprocess.Popen, launch, stdout=-1, stderr=subprocess.STDOUT)
    try:
        log = folder / "launched/metrics.jsonl"
        wait_until(lambda: launcher.poll() is not None or (log.exists() and log.read_text()))
        launcher.stdout.close()
        ports = hosts.open_ports(0)
        found = {
            "reached": hosts.reached(0, ports),
            "from inside": hosts.reached_by_another_user(ports),
        }
        launcher.send_signal(signal.SIGHUP)
        return found | {"ports": ports, "status": launcher.wait(PATIENCE)}
    finally:
        launcher.kill()


def run_jobs(folder):
    folder, report = Path(folder), {}
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be running under nohup.
    with contextlib.ExitStack() as stack:
        hosts = ScannedHosts(stack, len(MEMBERS) + 1)
        dual = {"family": socket.AF_INET6, "dualstack_ipv6": True}
        with hosts.call(0, socket.create_server, ("", 80), **dual):
            wait_until(lambda: len(hosts.reached(0, [80])) == 2)  # The outsider's network works.
            assert len(hosts.reached_by_another_user([80])) == 6  # And so do the other user's.
        report["launch"] = scan_under_launch(hosts, folder)
        report["TF_CONFIG"] = scan_under_tf_config(hosts, folder)
        with hosts.job(OVER_IPV6, lose_the_link, folder) as ranks:
            report["lost"] = [rank.join(PATIENCE) or rank.exitcode for rank in ranks]
    (folder / "report.json").write_text(json.dumps(report))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, uncompiled):
    require_private_network()
    folder = tmp_path_factory.mktemp("hosts")
    write_run_inputs(folder, eval_steps=0)
    train(folder, "one")
    (folder / "backwards.txt").write_text(TEXT[::-1], "utf-8")
    gptmesh.train(folder / "model.json", folder / "backwards.txt", model_path=folder / "backwards")
    for host, other in enumerate(["one", "backwards"]):
        shutil.copytree(folder / "one", folder / f"disk{host}/copy")
        shutil.copytree(folder / other, folder / f"disk{host}/other")
        (folder / f"disk{host}/scratch").mkdir()
    # Each rank finds its own disk at /proc/self/cwd.
    (folder / "own").symlink_to("/proc/self/cwd/other")
    (folder / "linked").mkdir()
    (folder / "linked/prepared-text").symlink_to("/proc/self/cwd/scratch")
    result = run_privately(calling(run_jobs, folder))
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture(scope="module")
def report(folder):
    return json.loads((folder / "report.json").read_text())


def test_two_hosts_give_one_processs_losses_across_an_outage_of_20_seconds(folder):
    assert outcomes(folder, "trained") == [None, None]
    found, expected = ([x["loss"] for x in logged(folder / run, "train")] for run in ("two", "one"))
    assert len(found) == 8 and found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("start", ["launch", "TF_CONFIG"])
def test_a_third_host_reaches_none_of_the_jobs_ports(report, start):
    assert len(report[start]["ports"]) == 2 and all(report[start]["ports"])
    assert report[start]["reached"] == []


@pytest.mark.parametrize("start", ["launch", "TF_CONFIG"])
def test_another_user_of_the_jobs_own_hosts_reaches_none_of_them(report, start):
    assert report[start]["from inside"] == []


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("new folders", "new: is not the same folder in processes 0 (10.9.0.1) and 1 (10.9.0.2)"),
        ("copied folders", "copy: is not the same folder"),
        ("linked subfolder", "prepared-text: is not the same folder"),
        ("other weights", "differ in the weights that they read"),
        ("other source", "differ in the weights that they read"),
        ("other text", "differ in the text that they read"),
    ],
)
def test_hosts_that_see_different_files_are_refused(folder, case, message):
    first, second = outcomes(folder, case)
    assert first == second and first.startswith("InputError") and message in first


def test_a_refused_job_leaves_each_hosts_disk_as_it_was(folder):
    for host in MEMBERS:
        disk = folder / f"disk{host}"
        assert sorted(os.listdir(disk)) == ["copy", "other", "scratch"]
        assert sorted(os.listdir(disk / "copy")) == sorted(os.listdir(folder / "one"))


def test_a_lost_link_ends_the_job_without_calling_a_process_dead(folder, report):
    assert report["lost"] == [1, 1]
    for rank in MEMBERS:
        message = (folder / f"lost-{rank}").read_text()
        assert f"no answer from process {1 - rank}" in message and "network is down" in message


def test_a_launched_job_saves_when_its_terminal_closes(folder, report):
    assert report["launch"]["status"] == 128 + signal.SIGHUP
    last = logged(folder / "launched", "train")[-1]["step"]
    assert Checkpoints(str(folder / "launched")).steps() == [last]
