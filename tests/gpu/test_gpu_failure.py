"""No wait on a GPU hangs, all get one verdict, and with `recover` the context stays usable."""

import os
import re
import struct
from pathlib import Path

import pytest

from harness import results, wait_until
from harness.gpu import (
    BROKEN,
    INVALID,
    MODES,
    OK,
    PEER,
    PLACES,
    UNITS,
    Wait,
    finish_all,
    many,
    meet,
    only_cuda,
)

pytestmark = pytest.mark.gpu


def assert_one_verdict(waits, code, *phrases):
    errors = {wait.expect(code, *phrases).error for wait in waits}
    assert len(errors) == 1, errors


def assert_usable(ranks, mode):
    for index, rank in enumerate(ranks):
        rank.ok("close")
        rank.ok(
            "gpu_open", name="after", rank=index, ranks=len(ranks), mode=mode, timeout_ms=20_000
        )
    assert meet(ranks, "block", count=3)[0].generation == 3


@pytest.mark.parametrize("mode", MODES)
def test_a_timeout_names_every_missing_rank_and_no_waiter(siblings, mode):
    for place in ["stream", "thread", "grid", "host"] if mode == PEER else ["stream", "block"]:
        ranks = siblings(5, mode=mode, name=place, timeout_ms=1500)
        waiters = [ranks[0], ranks[2], ranks[3]]
        waits = [Wait(rank, place) for rank in waiters]
        assert_one_verdict(waits, "TIMEOUT", "generation 1 after 1.5 s: ranks 1,4 missing")
        for rank in ranks:
            Wait(rank, "stream").expect("TIMEOUT", "ranks 1,4 missing")
            Wait(rank, "host").expect("TIMEOUT", "ranks 1,4 missing")
    assert_usable(ranks, mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("end", ["kill", "close"])
def test_a_rank_that_is_gone_is_named_to_waiters_in_every_place(
    daemon, siblings, gpu_process, mode, end
):
    ranks = siblings(7, ranks=8, mode=mode)
    victim = gpu_process()
    victim.ok("gpu_open", rank=7, ranks=8, mode=mode, timeout_ms=20_000)
    meet([*ranks, victim], "block")
    # Rank 0 is only late, and comes first in the order in which agents check.
    waits = [Wait(rank, place) for rank, place in zip(ranks[1:], PLACES, strict=True)]
    daemon.wait_for_barrier(generation=2, missing=[0, 7])
    if end == "kill":
        daemon.kill()
        victim.kill()
    else:
        victim.ok("close")
    code = "DIED" if end == "kill" else "LEFT"
    assert_one_verdict(
        waits, code, "generation 2", f"rank 7 (pid {victim.pid})", "ranks 0,7 missing"
    )
    if end == "kill":
        daemon.start()
    assert_usable(ranks, mode)


@pytest.mark.parametrize("place", ["stream", "thread", "block"])
@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "peer"])
def test_a_lone_waiter_sees_a_death_behind_a_late_rank(daemon, siblings, spawn, mode, place):
    _, own = siblings(2, ranks=3, mode=mode, timeout_ms=600_000)
    victim = spawn()
    victim.ok("open", rank=2, ranks=3)
    wait = Wait(own, place)
    daemon.wait_for_barrier(generation=1, missing=[0, 2])
    daemon.kill()  # Or it would tell.
    victim.kill()
    wait.expect("DIED", "rank 2")


def test_a_rank_that_dies_after_arriving_fails_only_the_next_generation(processes):
    own, victim = processes(2, mode=PEER)
    victim.ok("arrive")
    victim.kill()
    assert Wait(own, "block").expect("OK").generation == 1
    Wait(own, "block").expect("DIED", "generation 2")


@only_cuda
def test_a_parked_stream_passes_a_rank_that_died_before_it_wrote_its_doorbell(siblings, spawn):
    (own,), victim = siblings(1, ranks=2, mode="parked"), spawn()
    victim.ok("open", rank=1, ranks=2)
    victim.ok("arrive")
    fds = Path(f"/proc/{victim.pid}/fd").iterdir()
    with next(fd for fd in fds if "memfd:muster" in os.readlink(fd)).open("r+b") as segment:
        # A slot starts with the stamp, the doorbell and the generation.
        slot = re.search(b"(?s).{7}[^\0]" + re.escape(struct.pack("2Q", 1, 1)), segment.read())
        segment.seek(slot.start() + 8)
        segment.write(bytes(8))
    victim.kill()
    Wait(own, "stream").expect("OK")
    Wait(own, "stream").expect("DIED", "generation 2")


def test_a_stopped_rank_is_late_and_not_dead(daemon, processes):
    own, slow = processes(2)
    meet([own, slow], "stream")
    slow.stop()
    wait = Wait(own, "stream")
    wait_until(lambda: daemon.wait_for_barrier(missing=[1])["seats"][1]["state"] == "stopped")
    slow.resume()
    Wait(slow, "stream").expect("OK")
    wait.expect("OK")


def test_a_rank_that_never_opens_is_the_only_one_blamed(siblings):
    waits = [rank.send("enqueue", thread=1) for rank in siblings(2, ranks=3, timeout_ms=1000)]
    assert_one_verdict(waits, "TIMEOUT", ": rank 2 missing")


def test_a_death_before_all_have_opened_ends_the_first_wait(siblings, spawn):
    (own,) = siblings(1, ranks=3, timeout_ms=600_000)
    victim = spawn()
    victim.ok("open", rank=1, ranks=3)
    victim.kill()
    own.call("sync").expect("DIED", "rank 1", "ranks 1,2 missing")


@pytest.mark.parametrize("unit", UNITS)
def test_an_abort_stops_kernels_in_lockstep(daemon, siblings, unit):
    ranks = siblings(3, name="step", job="job")
    waits = [Wait(rank, unit, count=10**12) for rank in ranks]
    wait_until(lambda: daemon.barriers()[0]["generation"] > many(1000))
    assert daemon.cli("abort", "job", "--reason", "enough").returncode == 0
    assert_one_verdict(waits, "ABORTED", "enough")
    failed_at = ranks[0].call("verdict").generation
    assert all(wait.result().generation <= failed_at for wait in waits)


@pytest.mark.parametrize("has_dropped", [False, True])
def test_an_abort_stops_channels_that_never_wait_within_256_generations(
    daemon, siblings, has_dropped
):
    """The rank is alone, so only the check before an arrival can stop it."""
    *leavers, own = siblings(1 + has_dropped, channels=4, name="step", job="job")
    for leaver in leavers:
        for channel in range(4):
            leaver.ok("phase", op="drop", on_channel=channel)
    wait = Wait(own, "block", by_channel=1, blocks=4, threads=64, count=10**12)

    def generations():
        return [channel["generation"] for channel in daemon.barriers()[0]["channels"]]

    wait_until(lambda: min(generations()) > 300)
    assert daemon.cli("abort", "job").returncode == 0
    aborted_by = generations()
    wait.expect("ABORTED")
    assert all(now <= then + 256 for then, now in zip(aborted_by, generations(), strict=True))


@pytest.mark.parametrize("mode", MODES)
def test_a_break_frees_a_stream_with_many_queued_waits(daemon, siblings, mode):
    own, peer = siblings(2, mode=mode, timeout_ms=600_000)
    own.ok("enqueue", form="mark", stream=1)
    own.ok("enqueue", count=50)
    own.ok("enqueue", form="arrive", stream=1)
    own.ok("follow")
    daemon.wait_for_barrier(generation=1, missing=[1])
    peer.ok("abort", reason="stop")
    assert own.call("finish").expect("ABORTED", "generation 1", "stop").codes == [BROKEN]
    own.call("finish", stream=1).expect("ABORTED")
    assert_usable([own, peer], mode)


@pytest.mark.parametrize("mode", MODES)
def test_close_returns_after_a_break_with_waits_on_two_streams(daemon, siblings, mode):
    own, peer = ranks = siblings(2, mode=mode)
    own.ok("enqueue", form="mark", stream=1)
    for _ in range(10):
        for stream in (1, 0, 1):
            own.ok("enqueue", stream=stream)
        daemon.wait_for_barrier(generation=1, missing=[1])
        peer.ok("abort")
        for rank in ranks:
            rank.ok("close")
        for rank in ranks:
            rank.ok("gpu_open", rank=rank.handle, ranks=2, mode=mode, timeout_ms=20_000)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("before", ["nothing", "waits", "an arrival"])
def test_stream_waits_that_an_abort_refuses_get_one_verdict(siblings, spawn, mode, before):
    ranks, host = siblings(2, ranks=3, mode=mode), spawn()
    host.ok("open", rank=2, ranks=3)
    if before != "nothing":
        meet([*ranks, host], "host")
    if before == "an arrival":
        ranks[0].ok("enqueue", form="arrive")
        ranks[0].ok("drain")
    host.ok("abort")
    first = ranks[0].call("enqueue", form="await" if before == "an arrival" else "wait")
    later = [ranks[1].call("enqueue"), host.call("wait"), ranks[0].call("check")]
    assert {reply.expect("ABORTED").error for reply in later} == {first.error}


def test_host_waits_after_an_abort_get_one_verdict(siblings):
    ranks = siblings(2)
    meet(ranks, "stream", count=3)
    ranks[0].ok("abort")
    assert_one_verdict([Wait(rank, "host") for rank in ranks], "ABORTED", "generation 4")


@pytest.mark.parametrize("place", PLACES)
def test_different_labels_stop_everyone(siblings, place):
    ranks = siblings(3)
    waits = [Wait(r, place, label=x) for r, x in zip(ranks, ["save", "eval", None], strict=True)]
    assert_one_verdict(waits, "MISMATCH", 'rank 0 said "save"', 'rank 1 said "eval"')


@pytest.mark.parametrize("place", ["stream", "thread", "block"])
def test_a_label_that_differs_once_is_caught_after_many_that_agree(siblings, place):
    ranks = siblings(2)
    meet(ranks, place, label="step", count=10)
    waits = [Wait(r, place, label=x) for r, x in zip(ranks, ["step", "eval"], strict=True)]
    assert_one_verdict(waits, "MISMATCH", "generation 11", 'rank 1 said "eval"')


@pytest.mark.parametrize(("label", "code"), [("save", "OK"), (None, "OK"), ("eval", "MISMATCH")])
def test_a_split_wait_compares_the_label_of_its_arrival(siblings, label, code):
    own, peer = siblings(2)
    meet([own, peer], "block")
    own.ok("phase", op="arrive", label="save")
    token = own.ok("finish").generation
    peer.ok("phase", op="arrive", label=label)
    peer.ok("finish")
    own.ok("phase", op="await", token=token, label=label)
    own.call("finish").expect(code)


def test_fatal_keeps_later_work_from_running(processes):
    own, peer = processes(2, timeout_ms=500, fatal=1, mode=PEER)
    own.ok("enqueue")
    assert own.call("finish").expect("TIMEOUT", "rank 1 missing").gpu_error
    own.ok("close")
    peer.call("check").expect("TIMEOUT", "rank 1 missing")


def test_a_grid_that_cannot_gather_fails_and_never_arrives_again(daemon, siblings):
    own, peer = siblings(2, timeout_ms=500)
    own.ok("sync", unit="grid", lost_block=1)
    own.ok("sync", unit="block", clears=0)
    assert own.call("finish").expect("TIMEOUT", ": rank 0 missing").codes == [BROKEN]
    assert daemon.wait_for_barrier(state="broken")["arrivals"] == [None, None]
    peer.call("sync").expect("TIMEOUT")


@pytest.mark.parametrize("lost", [0, 1])
def test_two_grids_at_once_on_one_channel_are_refused(daemon, siblings, lost):
    """Each has one block of two, so neither can gather before the other starts."""
    own, _ = siblings(2)
    own.ok("enqueue", form="mark", stream=1)
    own.ok("sync", unit="grid", blocks=2, lost_block=1)
    own.ok("sync", unit="grid", blocks=2, lost_block=lost, stream=1, clears=0)
    assert own.call("finish").expect("INVALID", "out of turn").codes == [BROKEN]
    assert daemon.wait_for_barrier(state="broken")["arrivals"] == [None, None]


def test_a_stream_that_arrives_out_of_order_breaks_the_barrier(siblings):
    own, _ = siblings(2)
    own.ok("phase", op="arrive")
    own.ok("enqueue")
    assert own.call("finish").expect("INVALID", "out of turn").codes == [OK]
    own.call("phase", op="arrive").expect("INVALID")


def test_a_host_wait_on_a_gpu_handle_can_be_cancelled(daemon, siblings):
    own, peer = siblings(2)
    waiting = own.send("wait", thread=1)
    daemon.wait_for_barrier(generation=1, missing=[1])
    own.ok("cancel")
    token = waiting.expect("CANCELLED").generation
    own.ok("sync")
    assert own.ok("finish").codes == [INVALID]
    assert peer.ok("wait").release == own.ok("await", token=token).release


def test_kernels_run_on_while_the_daemon_is_away(daemon, processes):
    ranks = processes(2, mode=PEER)
    daemon.restart()
    meet(ranks, "block", count=5)
    daemon.kill()
    meet(ranks, "stream", count=5)
    daemon.start()
    daemon.wait_for_barrier(generation=10, is_complete=True, mode=PEER)


@only_cuda
def test_without_a_daemon_the_first_wait_falls_back(daemon, siblings):
    ranks = siblings(2)
    daemon.kill()
    meet(ranks, "block", count=10)
    info = ranks[0].ok("info")
    assert (info.mode, "musterd" in info.note) == ("pinned", True)


@only_cuda
def test_a_parked_stream_times_out_though_launches_block(gpu_process):
    own, peer = gpu_process(CUDA_LAUNCH_BLOCKING=1), gpu_process()
    for reply in results(
        p.send("gpu_open", rank=i, ranks=2, timeout_ms=1000, device=0)
        for i, p in enumerate([own, peer])
    ):
        reply.expect("OK")
    own.ok("enqueue")
    own.call("finish").expect("TIMEOUT", "rank 1 missing")


def test_opposite_orders_time_out_and_why_shows_the_cycle(daemon, processes):
    ranks = processes(2, name="a", job="job", timeout_ms=3000)
    for index, rank in enumerate(ranks):
        rank.ok("gpu_open", h=1, name="b", job="job", rank=index, ranks=2, timeout_ms=3000)
    for reply in results(r.send("wait", h=h) for h in (0, 1) for r in ranks):
        reply.expect("OK")
    for index, rank in enumerate(ranks):
        rank.ok("enqueue", h=index, on_default=1)
        rank.ok("enqueue", h=1 - index, on_default=1)
    daemon.wait_for_barrier(name="a", missing=[1])
    daemon.wait_for_barrier(name="b", missing=[0])
    assert "The waits form a cycle" in daemon.cli("why", "job").stdout
    daemon.wait_for_barrier(state="broken")
    codes = {rank.call("drain", h=h).code for rank in ranks for h in (0, 1)}
    assert "MUSTER_E_TIMEOUT" in codes


def test_a_reset_goes_on_with_fewer_ranks(siblings):
    ranks = siblings(3)
    ranks[1].ok("close")
    Wait(ranks[0], "block").expect("LEFT")
    ranks[0].ok("reset", rank=0, ranks=2)
    ranks[2].ok("reset", rank=1, ranks=2)
    assert meet([ranks[0], ranks[2]], "block", count=4)[0].generation == 4
    assert finish_all([ranks[0]])[0].codes == [OK]


@pytest.mark.parametrize("cancelled", ["drain", "wait"])
def test_a_drain_after_a_cancel_still_waits_for_the_last_rank(daemon, siblings, cancelled):
    own, peer = siblings(2, mode=PEER)
    own.ok("enqueue")
    daemon.wait_for_barrier(generation=1, missing=[1])
    for command in (cancelled, "drain"):
        own.ok("cancel")  # The next call that has to wait takes it.
        own.call(command).expect("CANCELLED")
    peer.ok("enqueue")
    own.ok("drain")


def test_waits_on_another_channel_keep_a_drain_from_timing_out(siblings):
    ranks = siblings(2, channels=2, timeout_ms=300)
    for rank in ranks:  # Some 3 s in all.
        rank.ok("sync", on_channel=1, count=200, pause_ns=120_000_000)
        rank.ok("enqueue")
    for reply in results(rank.send("drain", thread=1) for rank in ranks):
        reply.expect("OK")
