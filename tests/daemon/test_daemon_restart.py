"""The notes on disk, and how a new daemon gets the segments back."""

import os
import shutil
import signal
import struct
from pathlib import Path

import pytest

from harness import wait_all, wait_until
from harness.inspection import barriers, notes_folder, wait_for_no_notes
from harness.wire import Wire


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_an_open_is_held_until_a_member_hands_the_segment_back(daemon, open_ranks, number):
    (member,) = open_ranks(1, ranks=2)
    (before,) = barriers(daemon)
    member.stop()
    daemon.restart(number)
    daemon.restart(number)
    with Wire(daemon.socket) as wire, Wire(daemon.socket) as other:
        wire.open(rank=1, ranks=2).expect("PENDING", "restarted")
        wire.call(abort={"job": "default"}).expect("PENDING")
        other.open(name="another").expect("OK")
        member.resume()
        assert wire.open_when_ready(rank=1, ranks=2).opened.incarnation == before.incarnation
        member.ok("close")
    assert barriers(daemon) == []
    wait_for_no_notes(daemon)


def test_a_held_open_goes_through_when_no_member_is_alive(daemon, open_ranks):
    (member,) = open_ranks(1, ranks=2)
    (before,) = barriers(daemon)
    member.stop()
    daemon.restart()
    with Wire(daemon.socket) as wire:
        wire.open(rank=1, ranks=2).expect("PENDING")
        member.signal(signal.SIGKILL)  # A zombie is not alive either.
        assert wire.open_when_ready(rank=1, ranks=2).opened.incarnation > before.incarnation


def test_a_silent_member_is_given_up_on_but_not_a_stopped_one(daemon, open_ranks):
    (stopped,) = open_ranks(1, ranks=2, name="stopped")
    (closed,) = open_ranks(1, ranks=2, name="closed")
    stopped.stop()
    daemon.kill()
    closed.ok("close")
    daemon.start()
    with Wire(daemon.socket) as first, Wire(daemon.socket) as second:
        first.open_when_ready(name="closed", rank=1, ranks=2).expect("OK")
        second.open(name="stopped", rank=1, ranks=2).expect("PENDING")


def write_state_file(path, message):
    data = struct.pack("<I", len(message)) + message
    checksum = 0xCBF29CE484222325  # FNV-1a
    for byte in data:
        checksum = (checksum ^ byte) * 0x100000001B3 % 2**64
    path.write_bytes(data + struct.pack("<Q", checksum))


def spoil(path, how):
    data = path.read_bytes()
    if how == "torn":
        path.write_bytes(data[:-1])
    elif how == "damaged":
        path.write_bytes(data.replace(b"default", b"Default"))
    else:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_bytes()
        write_state_file(path, data[4:-8].replace(boot_id, b"x" * len(boot_id)))


def test_a_later_versions_state_file_is_read_and_other_formats_are_removed(daemon, open_ranks):
    (member,) = open_ranks(1, ranks=2)
    member.stop()
    daemon.kill()
    (path,) = notes_folder(daemon).iterdir()
    unknown_field = b"\xf8\x07\x01"
    write_state_file(path, path.read_bytes()[4:-8] + unknown_field)
    for name in ("7.note", "8.envoy"):
        (path.parent / name).write_bytes(b"muster-note\0\2\0\0\0" + bytes(700))
    daemon.start()
    with Wire(daemon.socket) as wire:
        wire.open(rank=1, ranks=2).expect("PENDING", "restarted")
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("how", ["gone", "torn", "damaged", "of another boot"])
def test_segments_come_back_without_their_notes(daemon, open_ranks, spawn, how):
    ranks = open_ranks(2, ranks=3)
    (before,) = barriers(daemon)
    for rank in ranks:
        rank.stop()
    daemon.kill()
    if how == "gone":
        shutil.rmtree(notes_folder(daemon))
    else:
        spoil(next(notes_folder(daemon).iterdir()), how)
    daemon.start()
    wait_for_no_notes(daemon)

    ranks[0].resume()
    (after,) = wait_until(lambda: barriers(daemon), "the segment to come back")
    assert after.incarnation == before.incarnation
    assert len(list(notes_folder(daemon).iterdir())) == 1
    late = spawn()
    late.call("open", rank=1, ranks=3).expect("TAKEN", f"pid {ranks[1].pid}")
    late.ok("open", rank=2, ranks=3)
    ranks[1].resume()
    wait_all([*ranks, late])


@pytest.mark.parametrize("peers", [0, 1])
def test_an_open_whose_reply_was_lost_gets_a_seat_again(daemon, open_ranks, spawn, peers):
    open_ranks(peers, ranks=2)
    with Wire(daemon.socket) as wire:
        first = wire.open(rank=1, ranks=2).opened.incarnation
        daemon.restart()
    with Wire(daemon.socket) as wire:
        if peers:
            assert wire.open_when_ready(rank=1, ranks=2).opened.incarnation == first
        else:
            wire.open(rank=1, ranks=2).expect("OK")
        (barrier,) = wire.status()
    assert (barrier.seats[1].state, barrier.seats[1].pid) == ("RUNNING", os.getpid())


def test_an_opener_that_never_asks_again_counts_as_dead(daemon, open_ranks):
    (waiter,) = open_ranks(1, ranks=2)
    with Wire(daemon.socket) as wire:
        wire.open(rank=1, ranks=2).expect("OK")
        daemon.restart()
    waiter.call("wait").expect("DIED", "rank 1")


def test_only_the_barriers_own_segment_is_taken_back(daemon, open_ranks):
    ranks = open_ranks(1, ranks=2)
    known = {"ranks": 2, "incarnation": barriers(daemon)[0].incarnation}
    with Wire(daemon.socket) as source, Wire(daemon.socket) as wire:
        source.open(name="other", ranks=2).expect("OK")
        unsealed = os.memfd_create("copy")
        wire.fds.append(unsealed)
        with source.segment() as segment:
            os.write(unsealed, segment)
        wire.open(source.fds, rank=1, **known).expect("INVALID", "not the shared memory")
        wire.open(source.fds, rank=0, **known).expect("TAKEN", f"pid {ranks[0].pid}")
        wire.open([unsealed], name="new", **known).expect("INVALID", "not the shared memory")
        assert [barrier.name for barrier in wire.status()] == ["default", "other"]


def test_barriers_work_when_notes_cannot_be_written(daemon, open_ranks):
    notes_folder(daemon).rmdir()
    wait_all(open_ranks(3))
    assert daemon.log().count("cannot save state") == 1
