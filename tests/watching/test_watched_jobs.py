"""What the library logs of a watched rank, and what the daemon makes of it."""

import os
import random
import signal

import pytest

from harness import results, wait_until
from harness.metrics import metrics, wait_for_metric
from harness.watching import job_in_file, wait_for_job, watch, watched_jobs
from harness.wire import Wire, decode

SOON = pytest.mark.daemon_config({"warn_after": "200ms"})
LATE = 'barriers{state="late"}'
MONITOR = 0xABC
UNDER_EXEC = {"MUSTER_EXEC": f"{MONITOR:x} 0 0"}


@pytest.fixture
def watched(daemon, spawn):
    def start(count, size=None, **env):
        env = {"MUSTER_JOB": "train", **env}
        return [watch(spawn(env=env), rank, size or count) for rank in range(count)]

    return start


def files_of(daemon, suffix):
    return sorted(daemon.state_dir.glob(f"incidents/*/*.{suffix}.incident"))


def hash_of(text):
    value = 0xCBF29CE484222325
    for byte in text.encode():
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value


def test_a_log_has_each_call_with_its_count_and_place(daemon, watched):
    first, second = watched(2)
    first.ok("enter", label="all_reduce float32", count=1024, file="train.py", line=7, leave=1)
    first.ok("enter", label="barrier")
    second.ok("transfer", label="recv", peer=0, blocks=1)
    (job,) = watched_jobs(daemon)
    assert (job.job, job.size, job.ended_ns) == ("train", 2, 0)
    ahead, behind = job.ranks
    (group,) = ahead.groups
    assert (group.name, group.entered, group.started, group.finished) == ("world", 2, 2, 1)
    calls = [ahead.sites[number - 1] for number in group.sites]
    assert [(call.label, call.file, call.line) for call in calls] == [
        ("all_reduce float32", "train.py", 7),
        ("barrier", "", 0),
    ]
    assert group.counts == [1024, 0]
    assert job.opened_ns < group.times_ns[0] < group.times_ns[1] < job.described_ns
    assert (behind.groups[0].entered, behind.seat.pid) == (0, second.pid)
    assert (behind.transfer.peer, behind.transfer.is_under_way) == (0, True)


def test_an_enqueued_collective_has_the_time_at_which_the_gpu_got_there(daemon, watched):
    (rank,) = watched(1)
    rank.ok("enter", enqueued=1, times=3)
    before = watched_jobs(daemon)[0]
    rank.ok("start", number=1)
    group = watched_jobs(daemon)[0].ranks[0].groups[0]
    assert (before.ranks[0].groups[0].started, group.started, group.entered) == (0, 1, 3)
    assert group.times_ns[0] > before.described_ns > group.times_ns[2]


def test_a_log_that_is_read_at_full_speed_stays_in_order(daemon, watched):
    (rank,) = watched(1)
    running = rank.send("enter", times=3_000_000, leave=1)
    entered = 0
    while entered < 3_000_000:
        group = watched_jobs(daemon, history=5000)[0].ranks[0].groups[0]
        assert group.times_ns == sorted(group.times_ns)
        entered = group.entered
    running.expect("OK")
    assert len(group.times_ns) == 4095


def test_members_are_given_once_and_closed_groups_make_room(daemon, watched):
    ranks = watched(3)
    for rank in (ranks[0], ranks[2]):
        rank.ok("group_open", g=1, name="row", members="2,0")
    rows = [rank.groups[1] for rank in watched_jobs(daemon)[0].ranks if len(rank.groups) > 1]
    assert [row.members for row in rows] == [[0, 2], []]

    opened = [ranks[1].ok("group_open", g=g, size=1).is_watched for g in range(2, 66)]
    assert opened == [1] * 63 + [0]
    ranks[1].ok("group_close", g=5)
    assert ranks[1].ok("group_open", g=65, size=1).is_watched
    assert "more than 64 groups" in watched_jobs(daemon)[0].ranks[1].notices[0]


def test_a_rank_that_comes_twice_starts_another_run(daemon, watched):
    watched(2)
    watched(1, size=2)
    assert [len(job.ranks) for job in watched_jobs(daemon)] == [2, 1]


def test_the_launcher_gives_rank_size_and_job(daemon, spawn):
    spawn().call("collectives_watch").expect("INVALID", "launcher")
    rank = spawn(env={"RANK": 2, "WORLD_SIZE": 3, "MASTER_PORT": 29500})
    rank.ok("collectives_watch")
    rank.ok("collectives_watch", rank=2, ranks=3)
    rank.call("collectives_watch", rank=0, ranks=3).expect("MISMATCH", "rank 2 of 3")
    (job,) = watched_jobs(daemon)
    assert job.job.startswith("torch-29500") and (job.ranks[0].rank, job.size) == (2, 3)


@pytest.mark.parametrize("daemon_is", ["gone", "stopped"])
def test_without_an_answer_the_rank_runs_on_unwatched(daemon, spawn, daemon_is):
    daemon.kill() if daemon_is == "gone" else daemon.stop()
    rank = spawn()
    rank.call("collectives_watch", rank=0, ranks=2).expect("NO_DAEMON")
    assert not rank.ok("group_open", size=2).is_watched
    assert rank.ok("enter", leave=1).number == 0
    rank.ok("transfer")


@pytest.mark.no_tsan("it starts a thread after a fork")
def test_a_forked_child_leaves_its_parents_log_alone(daemon, watched):
    (rank,) = watched(1, size=2)
    with rank.forked() as child:
        assert child.ok("enter").number == 0
        child.ok("group_close")
        watch(child, 1, 2).ok("enter", times=2)
    assert [rank.groups[0].entered for rank in watched_jobs(daemon)[0].ranks] == [0, 2]


def test_nothing_breaks_a_watched_job_or_shows_it_to_others(daemon, watched):
    watched(1)
    with Wire(daemon.socket) as wire:
        wire.call(abort={"job": "train"}).expect("INVALID")
        assert wire.status() == []
    if os.geteuid() == 0:
        assert watched_jobs(daemon, uid=12345) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_job_of_another_user_with_the_same_incarnation_hides_none(daemon, watched, cleanup):
    def hand_back(rank, incarnation):
        first, second = (cleanup.enter_context(Wire(daemon.socket, uid=12345)) for _ in range(2))
        first.open(job="source", ranks=1, watch={"ranks": 1}).expect("OK")
        place = {"job": "other", "ranks": 1, "watch": {"rank": rank, "ranks": 2}}
        second.open(first.fds, incarnation=incarnation, **place).expect("OK")

    hand_back(0, 2**62)
    watched(1)
    (own,) = watched_jobs(daemon, job="train")
    hand_back(1, own.incarnation)
    assert len(watched_jobs(daemon, job="train")) == len(watched_jobs(daemon, job="other")) == 1


@SOON
@pytest.mark.parametrize("no_end", [0, 1])
def test_a_late_job_has_an_incident_until_it_moves_on(daemon, watched, no_end):
    waiter, slow = watched(2)
    waiter.ok("enter", no_end=no_end)
    wait_for_metric(daemon, LATE, 1)
    (path,) = wait_until(lambda: files_of(daemon, "ending"))
    assert job_in_file(path).ranks[0].still_ms >= 200
    assert "watched job train is late: rank 0 waited" in daemon.log()
    slow.ok("enter", no_end=no_end, leave=1 - no_end)
    if not no_end:
        waiter.ok("leave", number=1)
    wait_for_metric(daemon, LATE, 0)
    wait_until(lambda: not files_of(daemon, "ending"))
    assert metrics(daemon)["generations_total"] == 1


@SOON
def test_a_root_that_has_left_its_broadcast_does_not_wait(daemon, watched):
    root, _ = watched(2)
    root.ok("enter", label="broadcast", leave=1)
    wait_for_job(daemon, lambda job: job.ranks[0].still_ms > 400)
    assert metrics(daemon)[LATE] == 0


def test_a_job_that_ends_well_leaves_a_summary(daemon, watched):
    for rank in watched(2):
        rank.ok("enter", times=100, leave=1)
        rank.send("exit")
    (path,) = wait_until(lambda: files_of(daemon, "summary"))
    assert [len(rank.groups[0].times_ns) for rank in job_in_file(path).ranks] == [100, 100]
    assert watched_jobs(daemon) == [] and files_of(daemon, "ending") == []
    (ended,) = watched_jobs(daemon, with_ended=True)
    assert ended.ended_ns and len(ended.ranks[0].groups[0].times_ns) == 64


@pytest.mark.daemon_config({"incidents": {"size_per_user": "100KiB"}})
def test_summaries_push_out_no_incident(daemon, watched):
    watched(1)[0].kill()
    wait_until(lambda: files_of(daemon, "ending"))
    for count in range(2, 6):
        (rank,) = watched(1)
        rank.ok("enter", times=4000, leave=1)
        rank.send("exit")
        wait_until(
            lambda count=count: (
                len(watched_jobs(daemon, with_ended=True, job="train")) == count
                and not watched_jobs(daemon)
            )
        )
    daemon.kill(signal.SIGTERM)
    assert (len(files_of(daemon, "ending")), len(files_of(daemon, "summary"))) == (1, 2)


def test_a_job_that_ends_badly_tells_when_and_how_each_rank_went(daemon, watched):
    raiser, killed = watched(2)
    raiser.ok("fail", reason="ValueError: bad batch")
    raiser.ok("fail", reason="a later one")
    raiser.send("exit", status=1)
    wait_for_job(daemon, lambda job: job.ranks[0].gone_ns)
    killed.kill()
    (path,) = wait_until(lambda: files_of(daemon, "ending"))
    first, second = job_in_file(path).ranks
    assert first.how == '"ValueError: bad batch"' and first.ended_badly and second.ended_badly
    assert 0 < first.failed_ns < first.gone_ns < second.gone_ns and not second.failed_ns


def test_a_restarted_daemon_gets_the_logs_back(daemon, watched):
    results(rank.send("enter", times=5) for rank in watched(2))
    (before,) = watched_jobs(daemon)
    daemon.restart()
    job = wait_for_job(daemon, lambda job: len(job.ranks) == 2)
    assert job.incarnation == before.incarnation
    assert [rank.groups[0].entered for rank in job.ranks] == [5, 5]


def test_no_scribble_on_a_log_harms_the_daemon(daemon):
    rng, words = random.Random(1), [0, 1, 2, 63, 4096, 2**32 + 5, 2**63, 2**64 - 1]
    with Wire(daemon.socket) as wire:
        wire.open(watch={"rank": 0, "ranks": 3}).expect("OK")
        segment, most = wire.segment(), 0
        for _ in range(20):
            for at in range(64 * 1024, 256 * 1024, 8):  # The sites, the groups and the first logs.
                if rng.random() < 0.3:
                    segment[at : at + 8] = rng.choice(words).to_bytes(8, "little")
            for job in watched_jobs(daemon, history=100, with_ended=True):
                most = max(most, len(job.ranks[0].groups))
                assert all(group.finished <= group.entered for group in job.ranks[0].groups)
    assert most > 32


def poll(wire, **fields):
    return wire.call(monitor={"id": MONITOR, **fields}).expect("OK").monitored


@SOON
def test_one_monitor_gets_one_turn_for_each_stall_and_for_the_end(daemon, spawn):
    with Wire(daemon.socket) as one, Wire(daemon.socket) as other:

        def polls(**fields):
            return [poll(one, **fields), poll(other, id=MONITOR + 1, **fields)]

        polls()
        envs = [{"MUSTER_JOB": "j", "MUSTER_EXEC": f"{MONITOR + i:x} 0 0"} for i in range(2)]
        ranks = [watch(spawn(env=env), rank, 2) for rank, env in enumerate(envs)]
        for number in (1, 2):
            ranks[0].ok("enter")
            turns = wait_until(lambda: [each.job_to_check for each in polls() if each.job_to_check])
            wait_for_job(daemon, lambda job: job.ranks[0].still_ms > 500)
            assert turns == ["j"] and not any(each.job_to_check for each in polls())
            ranks[1].ok("enter", leave=1)
            ranks[0].ok("leave", number=number)
            watched_jobs(daemon)
        assert [each.tells_ending for each in polls(claims_ending=True)] == [True, False]


def test_stacks_are_taken_when_asked_for_and_go_when_the_rank_moves(daemon, watched):
    with Wire(daemon.socket) as wire:
        poll(wire)
        (rank,) = watched(1, **UNDER_EXEC)
        assert poll(wire).targets == []
        assert watched_jobs(daemon, with_stacks=True)[0].ranks[0].stacks_are_due
        (target,) = poll(wire).targets
        assert target.pid == target.watch.pid == rank.pid
        for kind in ("PYTHON", "NATIVE"):
            stack = {"incarnation": target.incarnation, "kind": kind, "frames": f"in {kind}"}
            wire.call(stack=stack).expect("OK")
        if os.geteuid() == 0:
            with Wire(daemon.socket, uid=12345) as stranger:
                stranger.call(stack={**stack, "frames": "forged"})
        (seen,) = watched_jobs(daemon)[0].ranks
        assert [stack.frames for stack in seen.stacks] == ["in PYTHON", "in NATIVE"]
        assert not seen.stacks_are_due and poll(wire).targets == []
        rank.ok("enter")
        assert watched_jobs(daemon)[0].ranks[0].stacks == []


@pytest.mark.daemon_config({"limits": {"barriers_per_user": 1}})
def test_a_monitor_hears_what_is_not_watched(daemon, watched, spawn):
    with Wire(daemon.socket) as wire:
        poll(wire)
        watched(1, size=2, **UNDER_EXEC)[0].ok("notice", text="no hooks")
        spawn(env=UNDER_EXEC).call("collectives_watch", rank=1, ranks=2).expect("LIMIT")
        refusal, notice = poll(wire).notices
        assert "a rank is not watched" in refusal and "barriers_per_user" in refusal
        assert notice == "no hooks"


def test_a_canvass_brings_the_other_hosts_ranks_also_after_their_end(start_hosts, spawn):
    hosts = start_hosts(2)
    ranks = [
        watch(spawn(env={**host.env, "MUSTER_JOB": "j"}), rank, 2)
        for rank, host in enumerate(hosts)
    ]
    ranks[1].ok("enter", times=3)
    own, _ = (wait_for_job(host, lambda job: job.clock_error_us < 2**32 - 1) for host in hosts)

    def ask():
        asked = {"uid": own.uid, "job_hash": hash_of("j"), "known_incarnation": own.incarnation}
        with Wire(hosts[0].socket) as wire:
            wire.call(canvass=asked).expect("OK")
            (piece,) = wait_until(lambda: wire.call(collect={}).pieces.pieces)
        return decode("WatchedJob", os.fsencode(piece.data))

    other = ask()
    assert other.host != own.host and (other.ranks[0].rank, other.ended_ns) == (1, 0)
    ranks[1].kill()
    wait_until(lambda: not watched_jobs(hosts[1]))
    assert ask().ranks[0].groups[0].entered == 3
