"""Past a limit comes MUSTER_E_LIMIT, and no client can crash or stall the daemon."""

import contextlib
import multiprocessing
import os
import random
import resource
import socket
import struct

import pytest

from harness import DEADLINE_S, wait_all, wait_until
from harness.inspection import (
    ALICE,
    BOB,
    barriers,
    descriptors,
    needs_root,
    settled_descriptors,
    wait_for_descriptors,
)
from harness.wire import Wire, frame, opening


@pytest.fixture
def connect(daemon, cleanup):
    return lambda uid=None: cleanup.enter_context(Wire(daemon.socket, uid))


def open_until_refused(connect, uid=None, **fields):
    """Returns the connections that got a barrier each, and the refusal."""
    seated = []
    while True:
        wire = connect(uid)
        reply = wire.open(name=f"n{len(seated)}", **fields)
        if reply.code != "MUSTER_OK":
            wire.close()
            return seated, reply
        os.close(wire.fds.pop())
        seated.append(wire)
        assert len(seated) < 200, "no limit was met"


def limited(key, value):
    return pytest.param(key, marks=pytest.mark.daemon_config({"limits": {key: value}}))


@needs_root
@pytest.mark.parametrize(
    "key",
    [
        limited("connections_per_user", 3),
        limited("barriers_per_user", 3),
        limited("memory_per_user", "12MiB"),
    ],
)
def test_one_user_at_a_limit_leaves_the_others_alone(daemon, connect, key):
    seated, refusal = open_until_refused(connect, ALICE, ranks=28)  # Each takes about 3.7 MiB.
    refusal.expect("LIMIT", f"limits.{key}")
    assert len(seated) == 3
    connect(BOB).open(ranks=28).expect("OK")
    # What lingers for slow starters gives way, too.
    seated[0].close()
    wait_until(lambda: barriers(daemon)[0].seats[0].state == "DEAD", "the close to be seen")
    connect(ALICE).open(ranks=28).expect("OK")


@pytest.mark.daemon_config({"limits": {"connections_per_user": 2}})
def test_the_library_hears_why_it_was_turned_away(open_ranks, spawn):
    ranks = open_ranks(2)
    spawn().call("open", name="more", rank=0, ranks=1).expect("LIMIT", "2 connections")
    wait_all(ranks)


@needs_root
def test_one_user_cannot_take_the_last_descriptors(daemon, connect):
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (256, 256))
    open_until_refused(connect, ALICE)[1].expect("LIMIT", "file descriptors")
    connect(BOB).open().expect("OK")


def test_having_no_descriptor_at_all_is_survived(daemon, connect, open_ranks):
    ranks = open_ranks(2)
    early = connect()
    early.status()
    limits = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    waiting = connect()
    waiting.send(frame(open=opening(name="later")))
    early.open(name="now").expect("LIMIT")
    assert [barrier.state for barrier in early.status()] == ["IDLE"]
    early.call([early.socket.fileno()], status={}).expect("LIMIT", "out of file descriptors")
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, limits)
    waiting.receive().expect("OK")
    wait_all(ranks)


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (struct.pack("<I", 4097), "LIMIT"),
        (b"GET / HTTP/1.1\r\n\r\n", "LIMIT"),
        (struct.pack("<I", 3) + b"\xff\xff\xff", "INVALID"),
    ],
)
def test_what_is_no_frame_gets_a_reason_and_a_hang_up(connect, data, code):
    wire = connect()
    wire.send(data)
    wire.receive().expect(code, "is this a Muster client?")
    wire.expect_hang_up()


def test_half_a_frame_holds_up_nobody_else(connect):
    slow, other = connect(), connect()
    for byte in frame(open=opening()):
        assert other.status() == []
        slow.send(bytes([byte]))
    slow.receive().expect("OK")


def flood(wire, data):
    wire.socket.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            wire.socket.send(data)


def test_a_client_that_never_reads_holds_up_nobody_else(daemon, connect, open_ranks):
    connect().open(name="big", ranks=256, channels=8).expect("OK")
    held = settled_descriptors(daemon)
    with Wire(daemon.socket) as deaf:
        flood(deaf, frame(status={}) * 100)
        ranks = open_ranks(2)
        for _ in range(100):
            assert len(barriers(daemon)) == 2
        wait_all(ranks)
    for rank in ranks:
        rank.ok("close")
    wait_for_descriptors(daemon, held)


def test_a_slow_reader_gets_every_barrier_that_lasts(daemon, connect):
    seated = [connect() for _ in range(60)]
    for number, wire in enumerate(seated):
        wire.open(name=f"n{number}", ranks=256, channels=4, timeout_ms=1).expect("OK")
    reader, other = connect(), connect()
    reader.send(frame(status={}))
    for _ in seated:  # Meanwhile the daemon fills the reader's socket, and stops half way.
        other.status("none")
    for wire in seated[1:-1]:
        wire.close()
    wait_until(lambda: len(other.status()) == 2, "the others to end")
    names = []
    while (reply := reader.receive()).more:
        names.append(reply.barrier.name)
    assert names == [*(f"n{number}" for number in range(len(names) - 1)), "n59"]


def test_descriptors_do_not_pile_up_for_a_client_that_never_reads(daemon, connect):
    wire = connect()
    wire.open(ranks=2).expect("OK")
    wire.call(wire.fds, share={}).expect("OK")
    wire.send(frame(fetch={"rank": 0}) * 2)
    wait_until(lambda: barriers(daemon)[0].seats[0].state == "DEAD", "musterd to hang up")


@pytest.mark.parametrize("count", [1, 2, 253])
def test_stray_descriptors_are_closed(daemon, count):
    held = settled_descriptors(daemon)
    with open(os.devnull) as stray:
        with Wire(daemon.socket) as wire:
            wire.call([stray.fileno()] * count, status={}).expect("INVALID" if count > 1 else "OK")
        with Wire(daemon.socket) as wire:
            wire.send(b"\1", [stray.fileno()] * count)
    barriers(daemon)
    wait_for_descriptors(daemon, held)


def lingering_socket(cleanup):
    """Its last close blocks for an hour, since its peer never reads."""
    server = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    client = socket.create_connection(server.getsockname())
    client.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            client.send(bytes(1 << 16))
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 3600))
    return client


@pytest.mark.parametrize("route", ["stray", "surplus", "unread", "inbox", "handed back"])
def test_a_descriptor_whose_close_blocks_holds_up_nobody(daemon, cleanup, route):
    held = settled_descriptors(daemon)
    with Wire(daemon.socket) as wire:  # The first note starts the threads that write files.
        wire.open(name="first").expect("OK")
        wire.call(withdraw={}).expect("OK")
    wait_for_descriptors(daemon, held)
    threads = len(os.listdir(f"/proc/{daemon.pid}/task"))
    with Wire(daemon.socket) as wire:
        if route == "inbox":
            wire.open().expect("OK")
        daemon.stop()  # So that the last close is the daemon's.
        with lingering_socket(cleanup) as stray, open(os.devnull) as harmless:
            if route == "unread":
                wire.send(b"\xff" * 4)
            request = {
                "inbox": {"share": {}},
                "handed back": {"open": opening(incarnation=1)},
            }.get(route, {"status": {}})
            others = [harmless.fileno()] * (3 if route == "surplus" else 0)
            wire.send(frame(**request), [*others, stray.fileno(), *others])
        daemon.resume()
        wire.receive()
    assert barriers(daemon) == []
    wait_for_descriptors(daemon, held)
    wait_until(lambda: len(os.listdir(f"/proc/{daemon.pid}/task")) <= threads, "the closes to end")
    with Wire(daemon.socket) as wire:  # Its next one is closed, too.
        wire.call([wire.socket.fileno()], status={}).expect("OK")
    wait_for_descriptors(daemon, held)


@pytest.mark.daemon_config("warn_after: 1ms")
def scribble(daemon):
    chance = random.Random(1)
    for attempt in range(40):
        with Wire(daemon.socket) as wire:
            wire.open(name=f"n{attempt}", ranks=3, channels=2, timeout_ms=1).expect("OK")
            with pytest.raises(PermissionError):
                os.ftruncate(wire.fds[0], 0)
            with wire.segment() as segment:
                if attempt % 2:
                    segment[:] = chance.randbytes(len(segment))
                for _ in range(300):
                    segment[chance.randrange(0, 4096, 4)] = chance.choice([0, 1, 2, 5, 255])
            wire.status()
            wire.call(abort={"job": "default"})


def test_scribbled_segments_harm_only_their_own_barriers(daemon, open_ranks):
    ranks = open_ranks(2, job="bystander")
    held = settled_descriptors(daemon)
    # A seat that looks held is kept for as long as its process lives.
    scribbler = multiprocessing.get_context("fork").Process(target=scribble, args=[daemon])
    scribbler.start()
    scribbler.join(DEADLINE_S)
    assert scribbler.exitcode == 0
    wait_all(ranks)
    wait_for_descriptors(daemon, held)


def test_a_thousand_barriers_are_all_listed(daemon, cleanup):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 4096:
        pytest.skip("the limit on open files is too low")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    held = settled_descriptors(daemon)
    with contextlib.ExitStack() as seats:
        for number in range(1000):
            seats.enter_context(Wire(daemon.socket)).open(name=f"n{number}").expect("OK")
        assert descriptors(daemon) >= held + 2000
        assert [barrier.name for barrier in barriers(daemon)] == [f"n{n}" for n in range(1000)]
    wait_for_descriptors(daemon, held)
