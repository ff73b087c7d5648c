"""Nobody passes early, writes are visible, and all ranks get one time."""

import random

import pytest

from harness import results, wait_all


def test_nobody_passes_until_the_last_rank_arrives(open_ranks):
    ranks = open_ranks(4)
    for generation, last in enumerate(ranks, 1):
        early = [rank for rank in ranks if rank is not last]
        for rank in early:
            assert rank.ok("arrive").token == generation
        for rank in early:
            rank.call("try_await", token=generation, limit_ms=5).expect("PENDING")
        release = last.ok("wait").release
        assert {rank.ok("await", token=generation).release for rank in early} == {release}


def test_a_peer_that_is_one_generation_ahead_disturbs_nobody(open_ranks):
    fast, slow = open_ranks(2)
    for generation in (1, 3):
        slow.ok("arrive")
        first = fast.ok("wait")
        fast.ok("arrive")
        late_look = slow.ok("await", token=generation)
        assert (late_look.generation, late_look.release) == (generation, first.release)
        fast.call("try_await", token=generation + 1).expect("PENDING")
        assert slow.ok("wait").release == fast.ok("await", token=generation + 1).release


@pytest.mark.parametrize("relaxed", [None, 1])
def test_the_release_is_the_largest_arrival(open_ranks, relaxed):
    ranks = open_ranks(3)
    previous = 0
    for generation in (1, 2, 3):
        replies = wait_all(ranks, relaxed=relaxed)
        arrivals = [reply.arrival for reply in replies]
        assert (replies[0].generation, replies[0].release) == (generation, max(arrivals))
        assert min(arrivals) > previous
        assert [rank.ok("arrivals").stamps for rank in ranks] == [arrivals] * 3
        previous = max(arrivals)


def test_arrivals_stay_those_of_the_last_pass_while_peers_move_on(open_ranks):
    fast, slow = open_ranks(2)
    arrivals = [reply.arrival for reply in wait_all([fast, slow])]
    fast.ok("arrive")
    fast.call("arrivals").expect("INVALID", "before arriving again")
    assert slow.ok("arrivals").stamps == arrivals


def test_the_result_tells_how_long_the_rank_waited(open_ranks):
    early, late = open_ranks(2)
    early.ok("arrive")
    early.call("try_await", token=1, limit_ms=30).expect("PENDING")
    late.ok("wait")
    assert 30e6 <= early.ok("await", token=1).waited_ns < 60e9


@pytest.mark.parametrize("first", [2**31 - 3, 2**32 - 3, 2**32 - 2, 2**52 - 3])
def test_generations_cross_a_power_of_two(daemon, open_ranks, first):
    early, late = open_ranks(2, first_generation=first)
    for generation in range(first, first + 6):
        assert early.ok("arrive").token == generation
        early.call("try_await", token=generation).expect("PENDING")
        assert late.ok("wait").generation == early.ok("await", token=generation).generation
    daemon.wait_for_barrier(generation=first + 5, is_complete=True)


@pytest.mark.parametrize("crossing", [2**31, 2**32, 2**53, 2**61])
def test_stamps_cross_a_power_of_two(open_ranks, crossing):
    early, late = ranks = open_ranks(2)
    for rank in ranks:
        rank.ok("clock", frozen_ns=crossing - 32)
    for generation in range(1, 41):
        early.ok("arrive")
        early.call("try_await", token=generation).expect("PENDING")
        releases = {late.ok("wait").release, early.ok("await", token=generation).release}
        assert releases == {crossing - 33 + generation}


@pytest.mark.parametrize("again", ["arrive", "wait", "drop"])
def test_a_second_arrival_is_refused_and_counts_for_nothing(daemon, open_ranks, again):
    eager, other = open_ranks(2)
    eager.ok("arrive")
    eager.call(again).expect("INVALID", "await")
    eager.call("try_await", token=1).expect("PENDING")
    daemon.wait_for_barrier(generation=1, arrived_count=1, missing=[1])
    assert other.ok("wait").release == eager.ok("await", token=1).release
    other.ok("arrive")
    other.call("try_await", token=2).expect("PENDING")


@pytest.mark.parametrize("form", ["await", "try_await"])
def test_only_the_open_arrival_can_be_awaited(open_ranks, form):
    (rank,) = open_ranks(1)
    rank.call(form, token=1).expect("INVALID")
    rank.ok("arrive")
    for wrong in (0, 2):
        rank.call(form, token=wrong).expect("INVALID")
    rank.ok(form, token=1)
    rank.call(form, token=1).expect("INVALID")
    assert rank.ok("wait").generation == 2


def test_a_second_thread_cannot_wait_on_a_busy_handle(daemon, open_ranks):
    busy, other = open_ranks(2)
    first = busy.send("wait", thread=1)
    daemon.wait_for_barrier(arrived_count=1)
    for command, arguments in [("wait", {}), ("arrive", {}), ("await", {"token": 1})]:
        busy.call(command, **arguments).expect("INVALID")
    assert other.ok("wait").release == first.expect("OK").release


def test_a_wait_with_no_time_left_succeeds_when_all_have_arrived(open_ranks):
    first, second = open_ranks(2, timeout_ms=50)
    first.ok("arrive")
    second.ok("arrive")
    first.ok("open", h=1, name="timer", rank=0, ranks=2, timeout_ms=100)
    first.call("wait", h=1).expect("TIMEOUT")  # So both deadlines above have gone by.
    assert first.ok("await", token=1).release == second.ok("await", token=1).release


def test_a_try_with_no_time_succeeds_when_all_have_arrived(open_ranks):
    first, second = open_ranks(2)
    first.ok("arrive")
    first.call("try_await", token=1, limit_ms=0).expect("PENDING")
    second.ok("arrive")
    first.ok("try_await", token=1, limit_ms=0)


@pytest.mark.parametrize("size", [1, 2, 63, 64, 65, 256])
def test_one_thread_can_own_every_rank(daemon, spawn, size):
    owner = spawn()
    for rank in range(size):
        owner.ok("open", h=rank, rank=rank, ranks=size)
    for generation in (1, 2, 3):
        order = random.Random(generation).sample(range(size), size)
        for rank in order[:-1]:
            owner.ok("arrive", h=rank)
        for rank in order[:-1]:
            owner.call("try_await", h=rank, token=generation).expect("PENDING")
        last = owner.ok("wait", h=order[-1])
        for rank in order[:-1]:
            assert owner.ok("await", h=rank, token=generation).release == last.release
    daemon.wait_for_barrier(generation=3, total_count=size, arrived_count=size)


def seat_ranks(spawn, size, processes):
    """Spreads the ranks over processes. A rank's handle has its number."""
    puppets = [spawn() for _ in range(processes)]
    owners = [puppets[rank % processes] for rank in range(size)]
    for rank, owner in enumerate(owners):
        owner.ok("open", h=rank, rank=rank, ranks=size)
    return owners


def run_all(owners, ledger, **arguments):
    started = [
        owner.send("run", h=rank, thread=1, ledger=ledger, **arguments)
        for rank, owner in enumerate(owners)
    ]
    return [reply.expect("OK") for reply in results(started)]


@pytest.mark.parametrize(
    ("size", "processes", "generations"),
    [(1, 1, 5000), (2, 2, 5000), (2, 1, 5000), (8, 8, 500), (8, 1, 500), (256, 4, 10)],
)
def test_writes_are_visible_after_a_pass(daemon, spawn, new_ledger, size, processes, generations):
    ledger = new_ledger(size)
    replies = run_all(seat_ranks(spawn, size, processes), ledger, generations=generations)
    assert ledger.breaches() == []
    assert {reply.generation for reply in replies} == {generations}


def test_writes_are_stale_with_the_barrier_taken_out(daemon, spawn, new_ledger):
    ledger = new_ledger(2)
    run_all(seat_ranks(spawn, 2, 2), ledger, generations=100, delay_us=200, plant="no_barrier")
    assert any("passed early" in each or "stale" in each for each in ledger.breaches())


@pytest.mark.parametrize("seed", range(12))
def test_no_early_pass_and_one_time_whatever_the_delays_and_clocks(daemon, spawn, new_ledger, seed):
    dice = random.Random(seed)
    size = dice.randint(2, 7)
    owners = seat_ranks(spawn, size, dice.randint(1, size))
    for owner in owners:
        owner.ok("clock", offset_ns=dice.randint(-(10**10), 10**10))
    ledger = new_ledger(size)
    started = [
        owner.send(
            "run",
            h=rank,
            thread=1,
            ledger=ledger,
            seed=seed,
            generations=300,
            mix_forms=1,
            delay_us=dice.choice([0, 50, 1000]),
            delay_every=dice.choice([5, 50]),
            jitter_ns=dice.choice([0, 100, 10**6, 10**10]),
            drop_at=dice.randint(1, 300) if rank and dice.random() < 0.3 else None,
        )
        for rank, owner in enumerate(owners)
    ]
    for reply in results(started):
        reply.expect("OK")
    assert ledger.breaches() == []
    assert ledger.passed() == 300


@pytest.mark.parametrize("seed", range(8))
def test_any_order_of_steps_gives_what_a_simple_reference_gives(daemon, spawn, seed):
    """One thread takes random steps for all ranks, under a clock that jumps at will."""
    dice = random.Random(seed)
    size = dice.randint(2, 5)
    owner = seat_ranks(spawn, size, 1)[0]
    arrived, passed, last = [0] * size, [0] * size, [0] * size
    stamps = {}
    for _ in range(400):
        rank = dice.randrange(size)
        if arrived[rank] == passed[rank]:
            now = 10**18 + dice.randrange(10 ** dice.randint(1, 9))
            owner.ok("clock", frozen_ns=now)
            arrived[rank] = owner.ok("arrive", h=rank).token
            last[rank] = max(now & ~31, last[rank] + 1)
            stamps.setdefault(passed[rank] + 1, {})[rank] = last[rank]
            continue
        here = stamps[arrived[rank]]
        reply = owner.call("try_await", h=rank, token=arrived[rank])
        reply.expect("OK" if len(here) == size else "PENDING")
        if len(here) == size:
            assert (reply.arrival, reply.release) == (here[rank], max(here.values()))
            passed[rank], last[rank] = arrived[rank], reply.release
    assert min(passed) > 5
