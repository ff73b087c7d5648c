"""Commands on a host that has no rank of the job, such as a login node."""

import json
import os
import re
import subprocess

import pytest

from harness import results, wait_all, wait_until
from harness.bare_hosts import srun_variables
from harness.build import MUSTER
from harness.inspection import ALICE, BOB, needs_root
from harness.metrics import metrics, wait_for_metric
from harness.watching import watch
from harness.wire import Wire


def jobs_in(done):
    assert done.returncode == 0, done.stderr
    return [barrier["job"] for barrier in json.loads(done.stdout)["barriers"]]


@pytest.fixture
def hosts(start_hosts, store, folder):
    """Their store has a password. The last is the login node."""
    store.call("ACL", "SETUSER", "muster", "on", ">sesame", "~*", "&*", "+@all")
    (folder / "password").write_text("sesame")
    hosts = start_hosts(3, user="muster", password_file=str(folder / "password"))
    for host in hosts:
        wait_for_metric(host, "store_up", 1)
    return hosts


@pytest.fixture
def srun(spawn):
    def start(hosts, number, layout, env=(), **options):
        ranks = [
            spawn(
                env={
                    **srun_variables(number, r, layout),
                    "MUSTER_SOCKET": hosts[n].socket,
                    **dict(env),
                }
            )
            for r, n in enumerate(layout)
        ]
        for rank in ranks:
            rank.ok("open", **options)
        wait_all(ranks)
        return ranks

    return start


def test_status_why_and_abort_find_a_job_by_its_number(hosts, srun):
    login = hosts[2]
    array = {"SLURM_ARRAY_JOB_ID": 40, "SLURM_ARRAY_TASK_ID": 2}
    *early, late = srun(hosts, 42, [0, 0, 1], array, job="train")
    other = srun(hosts, 421, [0, 1])
    waits = [rank.send("wait") for rank in early]
    hosts[0].wait_for_barrier(job="train", generation=2, missing=[2])
    assert jobs_in(login.cli("status", "--json")) == ["slurm-421-0", "train"]
    assert jobs_in(login.cli("status", "--json", "--this-host")) == []
    for name in ("42", "40_2", "train"):
        assert jobs_in(login.cli("status", "--json", name)) == ["train"]
        assert f"rank 2 (pid {late.pid} on host host1)" in login.cli("why", name).stdout
    assert login.cli("history", "42").returncode == 0
    assert login.cli("abort", "4").returncode == 2
    assert login.cli("abort", "42", "--reason", "enough").returncode == 0
    for reply in results(waits):
        reply.expect("ABORTED", "enough")
    wait_all(other)
    for rank in [*early, late]:
        rank.close()
    wait_until(lambda: not hosts[0].barriers(job="train") and not hosts[1].barriers(job="train"))
    for host in hosts:
        assert "enough" in host.cli("why", "42").stdout


def test_a_job_of_one_host_is_found_too_but_not_aborted_by_a_common_name(hosts, srun):
    ranks = srun(hosts, 5, [0, 0])
    common = srun(hosts, 6, [0, 0], {"SLURM_JOB_ID": ""}, job="default")
    waiting = ranks[0].send("wait")
    wait_until(lambda: "on host host0" in hosts[2].cli("why", "5").stdout)
    assert hosts[2].cli("abort", "default").returncode == 2
    assert hosts[2].cli("abort", "slurm-5-0").returncode == 0
    waiting.expect("ABORTED")
    wait_all(common)


def test_a_store_without_a_password_reaches_no_job_of_one_host(start_hosts, srun):
    hosts = start_hosts(3)
    alone = srun(hosts, 5, [0, 0])
    srun(hosts, 6, [0, 1])
    assert jobs_in(hosts[2].cli("status", "--json")) == ["slurm-6-0"]
    assert hosts[2].cli("abort", "5").returncode == 2
    wait_all(alone)
    assert "needs no password" in hosts[2].cli("doctor", "--host").stdout


def test_a_job_is_found_though_its_first_hosts_are_lost(start_hosts, srun):
    *hosts, login = start_hosts(7)
    srun(hosts, 5, list(range(6)))
    for host in hosts[:3]:
        host.stop()
    assert jobs_in(login.cli("status", "--json")) == ["slurm-5-0"]


@needs_root
def test_nobody_finds_another_users_job(hosts, srun):
    ranks = srun(hosts, 42, [0, 1])
    with Wire(hosts[2].socket, uid=ALICE) as wire:
        for uid in (0, BOB):
            wire.call(canvass={"uid": uid, "abort": {"job": "42"}}).expect("DENIED")
        for asked in ({"status": {}}, {"abort": {"job": "42", "has_uid": True, "uid": 0}}):
            wire.call(canvass={"uid": ALICE, **asked}).expect("OK")
            pieces = []
            wait_until(
                lambda p=pieces: p.extend(wire.call(collect={}).pieces.pieces) or len(p) == 3
            )
            assert {piece.size for piece in pieces} == {len("..host0")}
    wait_all(ranks)


def test_a_watched_job_is_explained(hosts, spawn):
    ranks = [
        watch(spawn(env=srun_variables(9, r, [0, 1]) | {"MUSTER_SOCKET": hosts[r].socket}), r, 2)
        for r in range(2)
    ]
    ranks[0].ok("enter", label="all_reduce")
    wait_until(lambda: "rank 1 on host1 has not entered it" in hosts[2].cli("why", "9").stdout)


def test_jobs_with_private_stores_are_found_during_and_after_their_run(bare_hosts):
    login = bare_hosts[2]
    jobs = [bare_hosts.srun(number, [0, 1]) for number in (11, 12)]
    for ranks in jobs:
        for rank in ranks:
            rank.ok("open")
        wait_all(ranks)
    waiting = jobs[1][0].send("wait")
    assert jobs_in(login.cli("status", "--json")) == ["slurm-11-0", "slurm-12-0"]
    wait_until(lambda: f"on host {bare_hosts[1].node.address}" in login.cli("why", 12).stdout)
    assert "Nothing came" not in login.cli("why").stdout
    assert login.cli("abort", 12, "--reason", "enough").returncode == 0
    waiting.expect("ABORTED", "enough")
    wait_all(jobs[0])
    for rank in jobs[1]:
        rank.close()
    assert "enough" in login.cli("why", 12).stdout


def test_a_name_aborts_one_job_or_none(bare_hosts):
    jobs = [bare_hosts.srun(1, [0, 0], MUSTER_JOB="train")]
    jobs += [bare_hosts.srun(number, [0, 1], MUSTER_JOB="eval") for number in (2, 3)]
    jobs += [
        [bare_hosts.exec(1 + r, **srun_variables(4, r, [0, 1]), MUSTER_JOB="train") for r in (0, 1)]
    ]
    for ranks in jobs:
        for rank in ranks:
            rank.ok("open")
        wait_all(ranks)
    assert bare_hosts[0].cli("abort", "train").returncode == 0
    jobs[0][0].call("wait").expect("ABORTED")
    refused = bare_hosts[2].cli("abort", "eval")
    assert refused.returncode == 2
    assert re.search("several jobs.* (2 or 3|3 or 2)", refused.stderr)
    jobs[1][0].kill()
    jobs[1][1].kill()
    wait_until(
        lambda: "another Slurm job" in bare_hosts[2].cli("abort", "eval", SLURM_JOB_ID="2").stderr
    )
    for ranks in jobs[2:]:
        wait_all(ranks)
    waiting = jobs[2][0].send("wait")
    assert bare_hosts[2].cli("abort", "eval").returncode == 0
    waiting.expect("ABORTED")


def test_an_abort_by_number_reaches_a_script_between_its_waits(hosts, cleanup):
    script = f"{MUSTER} wait a 2>&1; echo; read line; {MUSTER} wait b"
    env = {k: str(v) for k, v in srun_variables(8, 0, [0]).items()}
    env = os.environ | env | {"MUSTER_SOCKET": str(hosts[0].socket)}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    shell = cleanup.enter_context(
        subprocess.Popen(["sh", "-c", script], env=env, text=True, **pipes)
    )
    assert shell.stdout.readline() == "\n"
    assert hosts[2].cli("abort", "8", "--reason", "enough").returncode == 0
    assert "enough" in shell.communicate("\n")[1]


def test_a_private_store_that_cannot_be_reached_is_not_passed_over_in_silence(bare_hosts):
    ranks = bare_hosts.srun(1, [0, 1])
    for rank in ranks:
        rank.ok("open")
    wait_all(ranks)
    bare_hosts[2].node.cut()
    assert "other hosts are left out" in bare_hosts[2].cli("status").stderr


def test_the_metrics_tell_whether_the_store_works(hosts, store):
    assert metrics(hosts[0])["store_authenticated"] == 1
    store.kill()
    wait_for_metric(hosts[0], "store_up", 0)
    assert "other hosts are left out" in hosts[0].cli("status").stderr
    store.start()
    store.call("ACL", "SETUSER", "muster", "on", ">sesame", "~*", "&*", "+@all")
    wait_for_metric(hosts[0], "store_up", 1)
    assert metrics(hosts[0])["store_failures_total"] == 1
