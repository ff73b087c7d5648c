"""Ranks meet from the host, on streams, in graphs and in kernels, and nobody passes early."""

import os
import time

import pytest

from harness import program, results, wait_all
from harness.build import IS_EMULATED
from harness.gpu import (
    MODES,
    OK,
    PEER,
    PLACES,
    SPINNING_MODES,
    UNITS,
    Wait,
    finish_all,
    many,
    meet,
    only_real,
)

pytestmark = pytest.mark.gpu

ROUNDS = int(os.environ.get("MUSTER_TEST_ROUNDS", "1000" if IS_EMULATED else "1000000"))


@pytest.mark.parametrize("mode", MODES)
def test_nobody_passes_until_the_last_has_arrived(daemon, siblings, mode):
    *early, last = siblings(3, mode=mode)
    for generation, place in enumerate(PLACES, 1):
        waits = [Wait(rank, place) for rank in early]
        status = daemon.wait_for_barrier(generation=generation, missing=[2])
        assert not any(wait.is_over() for wait in waits), place
        assert [stamp is not None for stamp in status["arrivals"]] == [True, True, False]

        replies = [wait.expect("OK") for wait in [Wait(last, place), *waits]]
        status = daemon.wait_for_barrier(generation=generation, is_complete=True, mode=mode)
        if place != "stream":
            assert {reply.release for reply in replies} == {max(map(int, status["arrivals"]))}
            assert replies[1].waited_ns > 0


@pytest.mark.parametrize("mode", SPINNING_MODES)
def test_ranks_agree_on_every_release_whatever_their_delays(siblings, mode):
    ranks = siblings(5, mode=mode)
    count = many(3000)
    for index, unit in enumerate(UNITS, 1):
        assert meet(ranks, unit, count=count, pause_ns=40_000)[0].generation == index * count
    assert meet(ranks, "block", count=count, relaxed=1, label="x")[0].generation == 5 * count


@pytest.mark.parametrize("mode", SPINNING_MODES)
@pytest.mark.parametrize(("count", "threads"), [(3, None), (5, 2)])
def test_every_arrival_lands_in_every_inbox(daemon, siblings, mode, count, threads):
    """Otherwise the records would still let all pass, only slowly."""
    ranks = siblings(count, mode=mode)
    for generation, place in enumerate(PLACES, 1):
        meet(ranks, place, **({"threads": threads} if place in UNITS[1:] else {}))
        status = daemon.wait_for_barrier(generation=generation, is_complete=True)
        for rank in ranks:
            rank.ok("inbox", generation=generation)
            stamps = finish_all([rank], values=count)[0]["values"]
            assert stamps == list(map(int, status["arrivals"])), place


def test_all_places_and_modes_mix_on_one_barrier(daemon, gpu_process, spawn):
    host, gpu = spawn(), gpu_process()
    options = {"ranks": 7, "timeout_ms": 20_000}
    host.ok("open", rank=6, **options)
    for rank, mode in enumerate(["auto", "parked", "peer", "pinned", "peer", "auto"]):
        gpu.ok("gpu_open", h=rank, rank=rank, mode=mode if mode in MODES else "auto", **options)
    for rank, unit in enumerate(UNITS, 2):
        gpu.ok("sync", h=rank, unit=unit, count=100, label="step")
    gpu.ok("enqueue", h=1, count=100, label="step")
    for _ in range(100):
        pending = [host.send("wait"), gpu.send("wait", label="step")]
        (release,) = {each.expect("OK").release for each in pending}
    assert {gpu.ok("finish", h=rank).release for rank in range(2, 6)} == {release}
    daemon.wait_for_barrier(generation=100, is_complete=True, mode="mixed")


def test_blocks_of_every_shape_can_arrive(siblings):
    ranks = siblings(3)
    for threads, rows in [(1, 1), (2, 1), (4, 1), (33, 1), (7, 9), (64, 1), (100, 1), (32, 32)]:
        for rank in ranks:
            rank.ok("plain_sync", threads=threads, rows=rows)
        assert [reply.codes for reply in finish_all(ranks)] == 3 * [[OK]]
    meet(ranks, "warp", threads=2, count=10)
    meet(ranks, "grid", blocks=1, threads=5, count=600)
    assert meet(ranks, "grid", blocks=40, count=many(600))[0].generation == 618 + many(600)


@pytest.mark.parametrize(("mode", "count"), [(PEER, 1), (PEER, 33), (PEER, 200), ("pinned", 256)])
def test_from_one_to_256_ranks(siblings, mode, count):
    ranks = siblings(count, mode=mode, bare=1, device=0)
    reply = ranks[0].ok("all_ranks", ranks=count, count=many(100))
    assert (len(set(reply.digests)), reply.faults) == (1, 0)


@pytest.mark.parametrize("unit", ["warp", "block", "grid"])
@pytest.mark.parametrize("held", [0, 1])
def test_a_unit_with_fewer_lanes_than_ranks_waits_for_every_rank(daemon, siblings, unit, held):
    *early, last = siblings(7, mode=PEER)
    way = {"threads": 2, "held": held, "pause_ns": 5000}
    waits = [Wait(rank, unit, count=many(500) + 1, **way) for rank in early]
    Wait(last, unit, count=many(500), **way).expect("OK")
    daemon.wait_for_barrier(generation=many(500) + 1, missing=[6])
    assert not any(wait.is_over() for wait in waits)
    release = Wait(last, unit, **way).expect("OK").release
    replies = [wait.expect("OK") for wait in waits]
    assert {(reply.release, reply.digest) for reply in replies} == {(release, replies[0].digest)}


@pytest.mark.alone
@pytest.mark.parametrize(
    ("mode", "place", "share"),
    [
        (PEER, "block", 1),
        ("pinned", "block", 1),
        (MODES[-1], "stream", 1),
        *((PEER, place, 10) for place in ("stream", "thread", "warp", "grid")),
        (PEER, "held warp", 1),
        *((PEER, f"held {unit}", 10) for unit in ("thread", "block")),
    ],
)
def test_what_was_written_before_arriving_is_visible_after_passing(siblings, mode, place, share):
    ranks = siblings(2 if place == "stream" else 3, mode=mode)
    way = {"on_stream": 1} if place == "stream" else {"unit": place.split()[-1]}
    way["held"] = int(place.startswith("held"))
    if place == "held block":
        way["threads"] = 32  # A larger one makes plain waits.

    def run(**arguments):
        pending = [
            rank.send("payload", thread=1, neighbour=(i + 1) % len(ranks), **way, **arguments)
            for i, rank in enumerate(ranks)
        ]
        for each in pending:
            each.result(timeout=600).expect("OK")
        return [rank.ok("finish", values=1) for rank in ranks]

    rounds = ROUNDS // share
    assert [(r.faults, r["values"]) for r in run(rounds=rounds)] == len(ranks) * [(0, [rounds])]
    assert any(reply.faults for reply in run(rounds=many(1000), barrier=0)), "the check cannot fail"


@pytest.mark.parametrize("mode", SPINNING_MODES)
def test_a_late_opener_meets_nothing_of_an_earlier_barrier(daemon, siblings, mode):
    first, late = siblings(2, mode=mode)
    meet([first, late], "block", count=101)
    first.ok("close")
    late.ok("close")

    first.ok("gpu_open", rank=0, ranks=2, mode=mode, timeout_ms=20_000)
    started = first.send("sync", thread=1)
    assert started.poll(timeout=2) is None, "the first wait must block until all have opened"
    late.ok("gpu_open", rank=1, ranks=2, mode=mode, timeout_ms=20_000)
    started.expect("OK")
    daemon.wait_for_barrier(generation=1, missing=[1])
    assert first.ok("is_busy").busy
    assert Wait(late, "block").expect("OK").release == first.ok("finish").release


@pytest.mark.parametrize("mode", MODES)
def test_every_replayed_wait_is_a_new_generation(daemon, siblings, mode):
    ranks = siblings(2, mode=mode)
    for rank in ranks:
        rank.ok("capture", waits=3)
    ranks[0].ok("replay", count=1)
    daemon.wait_for_barrier(generation=1, missing=[1])
    assert ranks[0].ok("is_busy").busy
    for reply in results(r.send("replay", thread=1, count=999 + r.handle) for r in ranks):
        reply.expect("OK")
    finish_all(ranks)
    assert meet(ranks, "host")[0].generation == 4001


@pytest.mark.parametrize("edge", [2**31, 2**32])
def test_nothing_changes_where_generations_outgrow_32_bits(siblings, edge):
    for index, mode in enumerate([PEER, MODES[-1]]):
        ranks = siblings(2, mode=mode, name=index, first_generation=edge - 5)
        meet(ranks, "stream", count=3 + 7 * index)
        assert meet(ranks, "block", count=10 - 7 * index)[0].generation == edge + 7


def test_one_handle_on_two_streams_arrives_in_the_order_of_the_calls(daemon, siblings):
    own, peer = siblings(2)
    own.ok("enqueue", form="mark", stream=1)
    own.ok("gate")
    own.ok("enqueue", label="first")
    own.ok("enqueue", label="second", stream=1)
    peer.ok("enqueue", label="first")
    peer.ok("enqueue", label="second")
    status = daemon.wait_for_barrier(generation=1, missing=[0])
    assert status["seats"][0]["is_enqueued"]
    own.ok("ungate")
    own.ok("drain")
    daemon.wait_for_barrier(generation=2, is_complete=True)


def test_two_kernels_on_one_handle_never_arrive_at_one_generation(siblings):
    own, peer = siblings(2)
    own.ok("enqueue", form="mark", stream=1)
    for stream in (0, 1):
        own.ok("sync", stream=stream, count=3000, clears=0)
    assert Wait(peer, "block", count=6000).expect("OK").generation == 6000
    assert own.ok("finish").codes == own.ok("finish", stream=1).codes == [OK]
    assert meet([own, peer], "host")[0].generation == 6001


@pytest.mark.parametrize("mode", MODES)
def test_a_host_wait_comes_after_the_queued_stream_waits(daemon, siblings, mode):
    own, peer = siblings(2, mode=mode)
    own.ok("gate")
    own.ok("enqueue", label="stream")
    waiting = own.send("wait", thread=1, label="host")
    peer.ok("enqueue", label="stream")
    daemon.wait_for_barrier(generation=1, missing=[0])
    own.ok("ungate")
    assert peer.ok("wait", label="host").generation == waiting.expect("OK").generation == 2


def test_a_host_wait_behind_a_kernels_wait_blocks_no_sibling(daemon, siblings):
    own, peer = siblings(2)
    own.ok("sync")
    daemon.wait_for_barrier(generation=1, missing=[1])
    waiting = own.send("wait", thread=1)
    assert waiting.poll(timeout=0.1) is None
    assert [peer.ok("wait").generation for _ in range(2)] == [1, 2]
    assert waiting.expect("OK").generation == 2


def test_a_stream_wait_is_an_nvtx_range(siblings):
    logger = program("nvtx_logger.so")
    if not logger.exists():
        pytest.skip("built without NVTX")
    (own,) = siblings(1, name="step", env={"MUSTER_NVTX": 1, "NVTX_INJECTION64_PATH": logger})
    own.ok("enqueue", label="halo")
    assert own.puppet.stderr().splitlines() == ["push muster step: halo", "pop"]


def test_the_default_stream_works(siblings):
    own, peer = siblings(2)
    own.ok("enqueue", on_default=1, count=3)
    peer.ok("enqueue", count=3)
    assert meet([own, peer], "host")[0].generation == 4


def test_close_lets_queued_waits_finish(processes):
    own, peer = processes(2)
    own.ok("enqueue", count=5)
    closing = own.send("close")
    assert [peer.ok("wait").generation for _ in range(5)] == [1, 2, 3, 4, 5]
    closing.expect("OK")
    peer.call("wait").expect("LEFT", "generation 6", "rank 0")


def test_a_stamp_from_outside_moves_the_clock_on_the_gpu(siblings):
    ranks = siblings(2)
    ahead = time.time_ns() + 30 * 10**9
    merged = ranks[0].ok("merge", stamp=ahead).stamp
    first = meet(ranks, "block")
    assert ahead < merged < first[0].arrival == first[1].release
    second = meet(ranks, "warp")
    assert second[1].arrival > first[1].release
    assert ranks[1].ok("merge").stamp > second[1].release


def test_arrivals_are_given_on_request(daemon, siblings):
    ranks = siblings(3)
    for generation, unit in enumerate(UNITS, 1):
        for rank in ranks:
            rank.ok("phase", op="arrivals", unit=unit)
        replies = finish_all(ranks, values=3)
        status = daemon.wait_for_barrier(generation=generation, is_complete=True)
        assert [reply["values"] for reply in replies] == 3 * [list(map(int, status["arrivals"]))]
    own = [reply.arrival for reply in meet(ranks, "host")]
    assert ranks[0].ok("arrivals").stamps == own


def test_status_shows_one_generation_while_kernels_run(daemon, siblings):
    ranks = siblings(3)
    waits = [Wait(rank, "block", count=10**12) for rank in ranks]
    seen = set()
    while len(seen) < 30:
        (status,) = daemon.barriers()
        assert status["arrived_count"] == sum(stamp is not None for stamp in status["arrivals"])
        seen.add((status["generation"], *(int(s) for s in status["arrivals"] if s)))
    ordered = [each for each in sorted(seen) if len(each) > 1]
    for before, after in zip(ordered, ordered[1:], strict=False):
        assert before[0] == after[0] or max(before[1:]) < min(after[1:])
    ranks[0].ok("abort")
    for wait in waits:
        wait.expect("ABORTED")


@pytest.mark.slow
@only_real("test_gpu_machines.py has timers that drift faster")
def test_stamps_stay_within_their_bound_after_a_long_wait(daemon, processes):
    own, peer = processes(2, timeout_ms=120_000)
    own.ok("enqueue")
    daemon.wait_for_barrier(generation=1, missing=[1])
    draining = own.send("drain", thread=1)
    assert draining.poll(timeout=60) is None
    peer.ok("wait")
    draining.expect("OK")
    for _ in range(20):
        reply = own.ok("clock_offset")
        assert abs(reply.offset_ns) <= reply.blur_ns + reply.bound_ns, reply
        if reply.blur_ns < 5000:
            break
    assert reply.blur_ns < 5000 and own.ok("info").clock_error_ns < 20_000, "too blurred to tell"
    wait_all([own, peer])
