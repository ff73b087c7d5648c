"""Incident files: one for each break, kept within limits, private, and never trusted."""

import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import time

import pytest

from harness import MUSTER, results, wait_all, wait_until
from harness.cli import muster
from harness.incidents import (
    START_NS,
    incident_files,
    made_up,
    wait_for_incidents,
    write_incident,
)
from harness.inspection import ALICE, BOB, needs_root
from harness.wire import Wire

COMMANDS = [["why"], ["history"], ["trace", "-o", "-"], ["report", "-o", "-"]]


def abort_as(daemon, uid, job):
    with Wire(daemon.socket, uid) as wire:
        incarnation = wire.open(job=job).expect("OK").opened.incarnation
        wire.call(abort={"job": job}).expect("OK")
    owner = os.geteuid() if uid is None else uid
    return daemon.state_dir / "incidents" / str(owner) / f"{incarnation}.incident"


def test_one_file_holds_the_verdict_the_members_and_their_last_generations(daemon, open_ranks):
    ranks = open_ranks(2)
    last = [wait_all(ranks) for _ in range(3)][-1]
    muster("abort", "default", "--reason", "bad loss", status=0)
    (path,) = wait_for_incidents(daemon)
    first_version = path.stat().st_ino
    verdict = ranks[0].call("wait").expect("ABORTED")
    daemon.status()
    wait_until(lambda: path.stat().st_ino != first_version, "the abort's failure info")
    daemon.kill()

    (barrier,) = json.loads(muster("why", "--json", status=1).stdout)["barriers"]
    assert barrier["verdict"]["text"] in verdict.error
    assert barrier["missing"][-1]["pid"] == ranks[1].pid
    (history,) = json.loads(muster("history", "--json").stdout)["barriers"]
    assert history["generations"][-1]["arrivals"] == [str(reply.arrival) for reply in last]
    assert list(path.parent.iterdir()) == [path]


def test_a_daemon_that_is_told_to_end_writes_what_it_has_not_seen_yet(daemon, open_ranks):
    (rank,) = open_ranks(1)
    daemon.stop()
    rank.ok("abort")
    os.kill(daemon.pid, signal.SIGTERM)
    daemon.resume()
    daemon.wait_exit()
    assert len(incident_files(daemon)) == 1


def test_a_restarted_daemon_leaves_the_file_as_it_is(daemon, open_ranks):
    waiter, victim = open_ranks(2)
    victim.kill()
    waiter.call("wait").expect("DIED")
    (path,) = wait_for_incidents(daemon)
    before = path.read_bytes()
    daemon.restart()
    daemon.wait_for_barrier(state="broken")
    daemon.kill(signal.SIGTERM)
    assert [each.read_bytes() for each in incident_files(daemon)] == [before]


@needs_root
@pytest.mark.daemon_config({"incidents": {"size_per_user": "1KiB"}})
def test_a_user_s_flood_pushes_out_only_its_own_oldest(daemon):
    bobs = abort_as(daemon, BOB, "precious")
    alices = [abort_as(daemon, ALICE, f"job{number}") for number in range(20)]
    daemon.kill(signal.SIGTERM)
    kept = incident_files(daemon, ALICE)
    assert bobs.exists() and 1 < len(kept) < 20 and kept == alices[-len(kept) :]
    assert sum(path.stat().st_size for path in kept) <= 1024


@pytest.mark.daemon_config({"incidents": {"keep_for": "1h"}})
def test_old_files_go_without_any_new_incident(daemon):
    old, soon, young = (abort_as(daemon, None, job) for job in "abc")
    daemon.kill(signal.SIGTERM)
    draft, foreign = old.with_suffix(".draft"), old.with_suffix(".txt")
    for path, age_s in ((old, 7200), (soon, 3599), (draft, 7200), (foreign, 7200)):
        path.touch()
        os.utime(path, (time.time() - age_s,) * 2)
    daemon.start()
    wait_until(lambda: set(old.parent.iterdir()) == {young, foreign}, "the old files to go")


@needs_root
@pytest.mark.daemon_config({"admin_group": 61500})
def test_only_the_owner_and_administrators_can_read_one(daemon):
    path = abort_as(daemon, ALICE, "secret")
    daemon.kill(signal.SIGTERM)
    if "access lists" in daemon.log():
        pytest.skip("this file system has no access lists")

    def succeeds(command, user, group=61499):
        options = {"user": user, "group": group, "extra_groups": [], "capture_output": True}
        return subprocess.run([command, path], check=False, **options).returncode == 0

    assert succeeds("cat", ALICE) and succeeds("cat", BOB, 61500)
    assert not succeeds("cat", BOB) and not succeeds("rm", ALICE)


@needs_root
def test_another_user_does_not_see_an_ended_barrier(daemon):
    abort_as(daemon, ALICE, "secret")

    def sees(uid):
        with Wire(daemon.socket, uid) as wire:
            return wire.call(status={"with_ended": 1}).barrier

    wait_until(lambda: sees(ALICE).ended_ns, "the barrier to end")
    assert not sees(BOB)


def test_a_full_disk_loses_no_other_incident_and_stops_nothing(daemon, open_ranks):
    first = abort_as(daemon, None, "first")
    wait_for_incidents(daemon)
    ranks = open_ranks(2, job="large")
    room = resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (2048, resource.RLIM_INFINITY))
    for _ in range(100):
        wait_all(ranks)
    ranks[1].kill()
    ranks[0].call("wait").expect("DIED")
    wait_until(lambda: "cannot write an incident" in daemon.log())
    assert "): dead" in muster("why", "large", status=1).stdout
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, room)
    last = abort_as(daemon, None, "last")
    daemon.kill(signal.SIGTERM)
    assert sorted(first.parent.iterdir()) == [first, last]


def test_a_state_folder_that_cannot_be_made_is_logged(daemon):
    daemon.state_dir.write_text("in the way")
    abort_as(daemon, None, "lost")
    wait_until(lambda: "cannot write an incident" in daemon.log() and daemon.status())


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda whole: b"", "is empty"),
        (lambda whole: whole[:5], "is cut short"),
        (lambda whole: whole[:20], "is cut short"),
        (lambda whole: whole[:-1], "is cut short"),
        (lambda whole: whole[:24] + bytes(len(whole) - 24), "is damaged"),
        (lambda whole: whole[:-1] + bytes([whole[-1] ^ 1]), "is damaged"),
        (lambda whole: whole.replace(b"\n", b"\r\n"), "is damaged"),
        (lambda whole: whole[:8] + b"\2" + whole[9:], "newer Muster"),
        (lambda whole: b"\xef\xbb\xbf" + whole, "is no incident file"),
    ],
)
def test_a_bad_file_is_named_and_hides_no_other(daemon, spoil, cause):
    good = abort_as(daemon, None, "good")
    daemon.kill(signal.SIGTERM)
    bad = good.with_name("1.incident")
    bad.write_bytes(spoil(good.read_bytes()))
    done = muster("why", status=1)
    assert "good/default was aborted" in done.stdout
    assert done.stderr.count("\n") == 1 and f"{bad} " in done.stderr and cause in done.stderr
    assert cause in muster("why", "--incident", bad, status=2).stderr


def test_a_fifo_among_the_files_is_named_and_hides_no_other(daemon):
    abort_as(daemon, None, "real")
    (path,) = wait_for_incidents(daemon)
    os.mkfifo(path.with_name("1.incident"))
    done = muster("why", status=1)
    assert "1.incident is no plain file" in done.stderr and "real" in done.stdout


@pytest.mark.no_tsan("its runtime reads files too")
def test_why_reads_little_of_other_jobs(daemon, open_ranks, new_ledger, folder):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    for job in range(10):
        ranks, ledger = open_ranks(2, job=job), new_ledger(2)
        results(rank.send("run", ledger=ledger, generations=2000) for rank in ranks)
        ranks[0].ok("abort")
        results(rank.send("close") for rank in ranks)
    abort_as(daemon, None, "mine")
    others = sum(path.stat().st_size for path in wait_for_incidents(daemon, 11))
    trace = ["-qe", "read,recvmsg,recvfrom", "-o", folder / "reads", MUSTER, "why", "mine"]
    muster(*trace, program="strace", status=1)
    read = sum(map(int, re.findall(r"= (\d+)$", (folder / "reads").read_text(), re.M)))
    assert read < others / 4


def mutate(value, rng, key=""):
    if isinstance(value, dict):
        return {k: mutate(each, rng, k) for k, each in value.items() if rng.random() > 0.02}
    if isinstance(value, list):
        return [mutate(each, rng, key) for each in value if rng.random() > 0.005]
    if isinstance(value, int) and rng.random() < 0.1:
        bits = 64 if re.search("_ns|stamp|generation|complete", key) else 32 - (key == "state")
        return rng.choice([0, 1, 7, 2 ** (bits - 1), 2**bits - 1])
    return value


def test_a_file_with_impossible_contents_is_shown_or_refused(folder):
    rng, statuses = random.Random(1), set()
    whole = made_up([[START_NS + 1000 * step + rank for rank in range(3)] for step in range(5)])
    whole["stall"] = {"generation": 6, "since_ns": START_NS, "waiting": [0], "missing": [2]}
    for _ in range(40):
        path = write_incident(folder, mutate(whole, rng), mutate(whole, rng))
        statuses |= {muster(*command, "--incident", path).returncode for command in COMMANDS}
    assert statuses == {0, 1, 2}
