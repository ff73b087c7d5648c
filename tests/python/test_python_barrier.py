"""The package's Barrier, in this process, with threads or C puppets as the other ranks."""

import asyncio
import copy
import gc
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from harness import DEADLINE_S, wait_until
from harness.cluster import launcher_variables
from harness.python import import_muster

muster = import_muster()


@pytest.fixture
def seats(daemon, cleanup):
    def take(count, **options):
        options = {"ranks": count, "timeout": DEADLINE_S, **options}
        return [cleanup.enter_context(muster.Barrier(rank=r, **options)) for r in range(count)]

    return take


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as threads:
        yield threads


def this_line():
    return sys._getframe(1).f_lineno


def test_threads_meet_so_waits_release_the_gil(seats, pool):
    results = list(pool.map(lambda barrier: barrier.wait("step"), seats(4)))
    assert {(r.generation, r.release) for r in results} == {(1, max(r.arrival for r in results))}
    assert repr(results[0]).startswith("Result(generation=1, ")
    assert "Z+" in muster.stamp_text(results[0].release)


def test_the_launcher_gives_rank_size_and_job(daemon, monkeypatch):
    for name, value in {"RANK": 1, "WORLD_SIZE": 3, "TORCHELASTIC_RUN_ID": "run7"}.items():
        monkeypatch.setenv(name, str(value))
    with muster.Barrier("step", timeout=timedelta(seconds=2.5)) as barrier:
        assert (barrier.rank, barrier.ranks, barrier.info().timeout) == (1, 3, 2.5)
        assert "run7" in barrier.info().job
        assert "rank 1 of 3" in repr(barrier)
    assert barrier.closed


def test_votes_and_reductions(seats, pool):
    def play(b):
        votes = (b.any(b.rank == 1), b.any([]), b.all(b.rank), b.all("yes"), b.ballot(b.rank != 1))
        words = (b.exchange(2**64 - 1 - b.rank), b.broadcast(b.rank + 5, source=2))
        return votes, words, (b.sum(-b.rank), b.min(b.rank - 1), b.max(b.rank))

    votes, words = (True, False, False, True, (0, 2)), ((2**64 - 1, 2**64 - 2, 2**64 - 3), 7)
    assert list(pool.map(play, seats(3))) == [(votes, words, (-3, -1, 2))] * 3


def test_arrive_wait_for_status_and_drop(seats):
    first, second = seats(2)
    token = first.arrive("step")
    assert first.wait_for(token, timeout=0.001) is None
    status = second.status()
    assert (status.generation, status.missing, status.arrivals[1]) == (1, (1,), None)
    assert {status, first.status()} == {status}
    assert "missing 1" in str(status)
    second.drop()
    assert first.wait_for().arrival == status.arrivals[0]
    assert first.wait().generation == first.metrics().count == 2


def test_split_channels_and_reset(seats, pool):
    ranks = seats(3, channels=2)
    low, none, high = pool.map(lambda b: b.split(None if b.rank == 1 else 4, -b.rank), ranks)
    with low, high:
        assert (none, low.rank, high.rank, high.ranks) == (None, 1, 0, 2)
        assert list(pool.map(lambda b: b.sum(1), [low, high])) == [2, 2]
    side = ranks[0].channel(1)
    side.arrive()
    assert (side.status().missing, ranks[0].status().missing) == ((1, 2), ())
    ranks[0].abort("again")
    ranks[0].reset(ranks=1)
    assert side.wait().generation == 1


def test_a_close_during_a_reset_holds(daemon, seats, pool):
    (barrier,) = seats(1)
    daemon.stop()
    resetting = pool.submit(barrier.reset)

    def has_begun():
        try:
            barrier.check()
        except muster.InvalidError:
            return True

    wait_until(has_begun)
    barrier.close()
    daemon.resume()
    resetting.result()
    with pytest.raises(muster.InvalidError, match="closed"):
        barrier.wait()


def test_marks_can_be_waited_for(seats, pool):
    waiter, marker = seats(2)
    assert waiter.wait_for_mark("saved", timeout=0) is None
    waiting = pool.submit(waiter.wait_for_mark, "saved", rank=1, timeout=DEADLINE_S)
    stamp = marker.mark("saved")
    assert (waiting.result().rank, waiting.result().stamp) == (1, stamp)
    for _ in range(600):
        marker.mark("step")
    with pytest.raises(muster.OverrunError) as overrun:
        waiter.wait_for_mark("saved", timeout=0)
    marker.close()
    with pytest.raises(muster.LeftError) as left:
        waiter.wait_for_mark("saved", rank=1, after=overrun.value.after, timeout=0)
    assert (left.value.missing, left.value.generation) == ((1,), None)


def test_an_error_has_the_missing_ranks_the_generation_and_the_call_site(open_ranks):
    (peer,) = open_ranks(1, ranks=2)
    with muster.Barrier(rank=1, ranks=2) as barrier:
        peer.ok("arrive")
        barrier.wait()
        peer.kill()
        with pytest.raises(muster.DiedError) as caught:
            line = this_line() + 1
            barrier.wait_for(barrier.arrive())
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.missing, error.generation, error.code) == ((0,), 2, "MUSTER_E_DIED")
    assert (error.filename, error.lineno) == (__file__, line)
    assert f"{__file__}:{line}" in str(error)


def test_a_timeout_names_all_who_are_missing(seats):
    (barrier,) = seats(1, ranks=3, timeout=0.01)
    for call in (barrier.wait, barrier.check):
        with pytest.raises(muster.TimedOutError) as caught:
            call()
        assert caught.value.missing == (1, 2)


def test_other_ranks_see_python_call_sites_whose_code_is_long_gone(open_ranks):
    (peer,) = open_ranks(1, ranks=2)
    with muster.Barrier(rank=1, ranks=2) as barrier:
        for number in range(20):
            exec(
                compile("\nbarrier.mark('save')", f"file{number}.py", "exec"), {"barrier": barrier}
            )
        exec(compile("\nbarrier.arrive('save')", "last\udcff.py", "exec"), {"barrier": barrier})
        peer.call("wait", label="eval").expect("MISMATCH", r'"save" at last\udcff.py:2')


def test_close_and_cancel_end_another_threads_wait(seats, pool):
    barrier, other = seats(2)
    waiting = pool.submit(barrier.wait)
    barrier.cancel()
    assert isinstance(waiting.exception(DEADLINE_S), muster.CancelledError)
    other.wait()
    assert barrier.wait_for().generation == 1

    waiting = pool.submit(barrier.sum, 1)
    wait_until(lambda: other.status().generation == 2)
    for call in (barrier.reset, barrier.wait):
        with pytest.raises(muster.InvalidError, match="another"):
            call()
    barrier.close()
    assert "closed during" in str(waiting.exception(DEADLINE_S))
    assert other.sum(2) == 3
    with pytest.raises(muster.LeftError):
        other.wait()


def test_a_channel_keeps_its_barrier_alive_and_the_last_reference_closes_it(seats):
    (other,) = seats(1, ranks=2, channels=2)
    channel = muster.Barrier(rank=1, ranks=2, channels=2).channel(1)
    gc.collect()
    assert channel.info().channel == 1
    del channel
    with pytest.raises(muster.LeftError):
        other.wait()


def test_asyncio_waits_share_one_thread_and_survive_cancellation(seats):
    async def play(first, second):
        results = await asyncio.gather(first.wait_async("a"), second.wait_async("a"))
        assert results[0].release == results[1].release
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(first.wait_async(), 0.01)
        second.wait()
        assert (await first.wait_for_async()).generation == 2
        assert await first.wait_for_mark_async("late", timeout=0.01) is None
        asyncio.get_running_loop().call_soon(second.mark, "late")
        assert (await first.wait_for_mark_async("late", timeout=DEADLINE_S)).rank == 1

    asyncio.run(play(*seats(2)))


@pytest.mark.parametrize(
    ("error", "options"),
    [
        *[(TypeError, {key: 1.5}) for key in ("name", "job", "rank", "ranks", "mode", "channels")],
        *[(TypeError, {key: True}) for key in ("rank", "timeout", "device", "socket")],
        *[(ValueError, {"rank": rank}) for rank in (-1, 1, 2**31, 2**70)],
        *[(ValueError, {"ranks": ranks}) for ranks in (0, 257)],
        *[(ValueError, {"timeout": timeout}) for timeout in (0, -1, float("nan"))],
        *[(ValueError, {"name": name}) for name in ("", "a\0b", "x" * 256, "\udcff")],
        *[(ValueError, {"device": device}) for device in (-1, "cpu", "cuda:x")],
        *[(ValueError, {"mode": mode}) for mode in ("fast", "peer")],
        (ValueError, {"channels": 0}),
        (ValueError, {"socket": "a\0b"}),
        (TypeError, {"timeout": "1"}),
    ],
    ids=ascii,
)
def test_wrong_options_are_refused_before_any_daemon_is_asked(error, options):
    with pytest.raises(error):
        muster.Barrier(**{"rank": 0, "ranks": 1, **options})


def test_wrong_arguments_are_no_arrival(seats):
    (barrier,) = seats(1)
    wrong = {
        TypeError: "wait(1)|wait(b'x')|wait('a', 0)|wait(stream='0')|wait(stream=True)|sum(1.0)|"
        "mark(relaxed=True)|exchange(None)|abort(3)|channel('1')|wait_for('1')|split(0, 0.5)",
        ValueError: "wait('x' * 128)|mark('a\\0')|wait(stream=0)|wait(stream=-1)|sum(2**63)|"
        "exchange(-1)|exchange(2**64)|broadcast(0, 1)|channel(1)|channel(-1)|wait_for(7)|split(-1)|"
        "wait_for(timeout=-1)|wait_for_mark(rank=1, timeout=0)|wait_for_mark(after=-1)|"
        "metrics('x')|reset(rank=3)|drain()|device_bytes()|__init__(rank=0, ranks=1)",
    }
    for error, calls in wrong.items():
        for call in calls.split("|"):
            with pytest.raises(error):
                eval(f"barrier.{call}")
    with pytest.raises(TypeError):
        copy.copy(barrier)
    assert barrier.wait().generation == 1


def test_calls_leak_no_references(seats):
    (barrier,) = seats(1)

    def churn():
        for _ in range(500):
            barrier.wait("a"), barrier.mark("b"), barrier.exchange(1), barrier.ballot(1)
            barrier.status(), barrier.info(), barrier.metrics(), barrier.channel(0)
            barrier.wait_for(barrier.arrive()), barrier.wait_for_mark(timeout=0)
            with pytest.raises(muster.InvalidError):
                barrier.wait_for(0)
        gc.collect()
        return sys.getallocatedblocks()

    churn()
    before = churn()
    assert churn() - before < 250


def test_a_status_and_an_error_hold_all_ranks_of_a_large_job(start_hosts, monkeypatch):
    (host,) = start_hosts(1)
    for name, value in launcher_variables(5000, 8192, 0, 1).items():
        monkeypatch.setenv(name, str(value))
    others = (*range(5000), *range(5001, 8192))
    with muster.Barrier("large", job="j", socket=str(host.socket), timeout=0.05) as barrier:
        assert (barrier.rank, barrier.info().host_ranks) == (5000, 1)
        with pytest.raises(muster.BrokenError) as caught:
            barrier.wait()
        assert caught.value.missing == barrier.status().missing == others
        assert barrier.status().arrivals[5000]
