"""The status and the metrics that a rank can read itself."""

import time

from harness import wait_all

EXPLICIT, BLOCK, GRID, WAIT_POINT = range(4)


def counts(seen):
    return seen.generation, seen.arrived_count, seen.total_count, seen.is_complete, seen.missing


def test_a_snapshot_follows_a_generation(open_ranks, daemon):
    first, second, third = open_ranks(3, job="j", name="a\nb")
    daemon.kill()
    assert counts(first.ok("snapshot")) == (0, 0, 3, 0, [0, 1, 2])
    first.ok("arrive")
    third.ok("drop")
    waiting = second.ok("snapshot")
    assert counts(waiting) == (1, 2, 3, 0, [1])
    assert waiting.text == r"j/a\x0ab at generation 1 (host): 2 of 3 arrived, missing 1"
    second.ok("wait")
    stamps = second.ok("arrivals").stamps
    assert waiting.arrivals == [stamps[0], 0, stamps[2]]
    done = first.ok("snapshot")
    assert (counts(done), done.arrivals, done.mode) == ((1, 3, 3, 1, []), stamps, "host")
    assert done.text.endswith("3 of 3 arrived, complete")
    second.ok("arrive")
    assert counts(first.ok("snapshot")) == (2, 1, 2, 0, [0])


def test_snapshots_are_equal_exactly_when_nothing_differs(open_ranks):
    first, second = open_ranks(2, channels=2)
    first.ok("channel", index=1, to=1)
    first.ok("open", h=2, name="other", rank=0, ranks=2)
    start = first.ok("snapshot")
    assert first.ok("snapshot").is_as_before
    assert second.ok("snapshot").hash == start.hash
    others = [first.ok("snapshot", h=h) for h in (2, 1)]
    assert "channel 1" in others[1].text
    second.ok("arrive")
    others.append(first.ok("snapshot"))
    assert not any(other.is_as_before for other in others)
    assert len({each.hash for each in [start, *others]}) == 4
    first.call("snapshot", h=9).expect("INVALID")


def test_counts_are_exact_and_by_kind(open_ranks):
    (rank,) = open_ranks(1, channels=2)
    rank.ok("channel", index=1, to=1)
    for _ in range(40):
        rank.ok("wait")
        rank.ok("sum", h=1)
    rank.ok("await", token=rank.ok("arrive").token)
    rank.call("mark_wait", limit_ms=0).expect("PENDING")
    rank.ok("mark")
    rank.ok("mark_wait")
    rank.ok("abort")
    rank.call("wait").expect("ABORTED")
    found = [rank.ok("metrics", kind=kind) for kind in (EXPLICIT, BLOCK, GRID, WAIT_POINT)]
    assert [each.count for each in found] == [81, 0, 0, 1]
    assert 8 <= found[EXPLICIT].sampled <= 14
    assert 0 < found[EXPLICIT].p50_ns <= found[EXPLICIT].p99_ns <= found[EXPLICIT].max_ns
    assert (found[GRID].mean_ns, found[GRID].max_ns) == (0, 0)
    rank.call("metrics", kind=4).expect("INVALID", "kind 4")


def test_the_cost_is_the_time_from_arrival_to_passing(open_ranks):
    ranks = open_ranks(2)
    before = time.monotonic_ns()
    ranks[0].ok("arrive")
    arrived = time.monotonic_ns()
    ranks[0].call("try_await", token=1, limit_ms=20).expect("PENDING")
    ranks[1].ok("wait")
    least = time.monotonic_ns() - arrived
    ranks[0].ok("await", token=1)
    most = time.monotonic_ns() - before
    one = ranks[0].ok("metrics")
    assert one.sampled == 1
    assert least <= one.mean_ns <= most
    assert one.mean_ns <= one.p50_ns == one.p99_ns == one.max_ns <= 1.25 * one.mean_ns
    wait_all(ranks)
    assert ranks[0].ok("metrics").count == 2
