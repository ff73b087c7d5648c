"""Who meets whom where no launcher says: kin, strangers, containers and user namespaces."""

import pytest

from harness import Daemon, results, wait_all
from harness.cli import muster
from harness.inspection import ALICE, BOB, needs_root
from harness.namespace import in_namespace
from harness.wire import Wire

STRANGER = ["sh", "-c", '"$@"; exit', "sh"]  # The program gets a parent of its own.


def assert_apart(first, second):
    tokens = [rank.ok("arrive").token for rank in (first, second)]
    for rank, token in zip((first, second), tokens, strict=True):
        rank.call("try_await", token=token).expect("PENDING")


def test_unrelated_programs_without_a_job_never_meet_and_why_says_so(daemon, spawn):
    programs = [spawn(prefix=STRANGER) for _ in range(2)]
    for rank, program in enumerate(programs):
        program.ok("open", rank=rank, ranks=2)
    assert_apart(*programs)
    assert "set a job" in muster("why").stdout


def test_they_meet_once_they_name_a_job(daemon, spawn):
    programs = [spawn(prefix=STRANGER), spawn(prefix=STRANGER, env={"MUSTER_JOB": "ours"})]
    programs[0].ok("open", rank=0, ranks=2, job="ours")
    programs[1].ok("open", rank=1, ranks=2)
    wait_all(programs)


def test_two_programs_use_the_same_seats_side_by_side(daemon, spawn):
    programs = {value: spawn(prefix=STRANGER) for value in (1, 100)}
    for rank in range(2):
        for program in programs.values():
            program.ok("open", h=rank, rank=rank, ranks=2)
    for value, program in programs.items():
        sums = results(program.send("sum", h=rank, thread=1, value=value) for rank in range(2))
        assert [reply.expect("OK").out for reply in sums] == [2 * value] * 2


@pytest.mark.no_tsan("it cannot follow a thread that starts after a fork")
def test_a_process_meets_its_child(daemon, spawn):
    parent = spawn(prefix=STRANGER)
    parent.ok("open", rank=0, ranks=2)
    token = parent.ok("arrive").token
    with parent.forked() as child:
        child.ok("open", h=1, rank=1, ranks=2)
        child.ok("wait", h=1)
    parent.ok("await", token=token)


def test_strangers_stay_apart_across_a_restart(daemon, spawn):
    programs = [spawn(prefix=STRANGER) for _ in range(2)]
    programs[0].ok("open", rank=0, ranks=2)
    daemon.restart()
    programs[1].ok("open", rank=1, ranks=2)
    assert_apart(*programs)


def test_the_first_processes_of_two_containers_are_no_kin(daemon, spawn):
    container = in_namespace("true", "--pid", "--kill-child", "--mount-proc")
    programs = [spawn(prefix=container) for _ in range(2)]
    for rank, program in enumerate(programs):
        program.ok("open", rank=rank, ranks=2)
    assert_apart(*programs)


def test_jobs_on_the_same_port_of_two_containers_stay_apart(daemon, spawn):
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
    container = in_namespace("true", "--net")
    programs = [spawn(prefix=container, env=job | {"RANK": rank}) for rank in range(2)]
    for program in programs:
        program.ok("open")
    assert_apart(*programs)


@needs_root
def test_users_whom_the_daemons_namespace_does_not_map_are_denied(folder, cleanup):
    daemon = Daemon(folder, prefix=in_namespace("true"))
    cleanup.callback(daemon.close)
    for user in (ALICE, BOB):
        with Wire(daemon.socket, user) as wire:
            wire.open().expect("DENIED", "user namespace")
    with Wire(daemon.socket) as wire:
        wire.open().expect("OK")
