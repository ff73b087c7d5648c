"""Opening: options, and bad input, which gets its code and one line with the cause and the fix."""

import resource
import socket

import pytest

from harness import results, wait_all

BAD_OPTIONS = [
    ({"rank": 2, "ranks": 2}, "INVALID", ["rank 2", "0 to 1"]),
    ({"rank": -2}, "INVALID", ["rank -2"]),
    ({"ranks": -1}, "INVALID", ["ranks is -1"]),
    ({"ranks": 257}, "LIMIT", ["257", "256"]),
    ({"rank": None}, "INVALID", ["rank", "muster run"]),
    ({"ranks": None}, "INVALID", ["ranks", "muster run"]),
    ({"no_options": 1}, "INVALID", ["muster run"]),
    ({"name": ""}, "INVALID", ["name", "empty"]),
    ({"job": ""}, "INVALID", ["job", "empty"]),
    ({"name": "x" * 256}, "LIMIT", ["name", "255"]),
    ({"job": "x" * 256}, "LIMIT", ["job", "255"]),
    ({"socket": "/" + "x" * 200}, "LIMIT", ["socket", "107"]),
    ({"node": 16384}, "LIMIT", ["node", "16384"]),
    ({"channels": 1025}, "LIMIT", ["1025", "1024"]),
    ({"ranks": 256, "channels": 1024}, "LIMIT", ["fewer channels"]),
    ({"first_generation": 2**52 + 1}, "LIMIT", ["first_generation"]),
    ({"mode": "peer"}, "INVALID", ["peer", "muster_gpu_open"]),
    ({"mode": "mixed"}, "INVALID", ["mode"]),
    ({"mode": -1}, "INVALID", ["mode"]),
    ({"size": 0}, "INVALID", ["MUSTER_OPTIONS_INIT"]),
    ({"size": 16}, "INVALID", ["MUSTER_OPTIONS_INIT"]),
    ({"size": 2**31}, "INVALID", ["MUSTER_OPTIONS_INIT"]),
]

# sizeof(muster_options) in the first release, which every later one must take.
FIRST_OPTIONS_SIZE = 72


def test_bad_options_are_refused_and_take_no_seat(daemon, spawn):
    puppet = spawn()
    for options, code, phrases in BAD_OPTIONS:
        reply = puppet.call("open", **{"rank": 0, "ranks": 1, **options}).expect(code, *phrases)
        assert "; " in reply.error, f"no fix in {reply.error!r}"
        assert not reply.has_handle
    assert daemon.barriers() == []
    puppet.ok("open", rank=0, ranks=1)
    assert puppet.stderr() == ""


def test_options_of_the_first_release_work(open_ranks):
    wait_all(open_ranks(2, size=FIRST_OPTIONS_SIZE, tail=0xFF))


def test_options_of_a_newer_release_work_unless_they_ask_for_more(daemon, spawn):
    puppet = spawn()
    size = puppet.call("open").options_size + 16
    puppet.call("open", rank=0, ranks=1, size=size, tail=1).expect("UNSUPPORTED", "upgrade")
    puppet.ok("open", rank=0, ranks=1, size=size, tail=0)
    puppet.ok("wait")


def test_info_gives_the_defaults(open_ranks):
    info = open_ranks(2)[1].ok("info")
    expected = {"job": "default", "name": "default", "note": "", "mode": "host", "rank": 1}
    expected |= {"ranks": 2, "channel": 0, "channels": 1, "group": 0, "groups": 1}
    expected |= {"timeout_ms": 600_000, "clock_error_ns": 0}
    assert {key: info[key] for key in expected} == expected


def test_names_may_hold_any_bytes_up_to_the_limit(open_ranks):
    name = bytes(range(1, 256))
    ranks = open_ranks(2, name=name, job="../größe %s")
    wait_all(ranks)
    info = ranks[0].ok("info")
    assert (info.name.encode(errors="surrogateescape"), info.job) == (name, "../größe %s")
    ranks[0].ok("close")
    assert ranks[1].call("wait").expect("LEFT").error.isprintable()


def test_the_longest_timeout_does_not_wrap_to_none(open_ranks):
    early, late = open_ranks(2, timeout_ms=2**64 - 1)
    early.ok("arrive")
    early.call("try_await", token=1, limit_ms=20).expect("PENDING")
    waiting = early.send("try_await", token=1, limit_ms=2**64 - 2)
    assert late.ok("wait").release == waiting.expect("OK").release


@pytest.mark.parametrize(
    "other", [("a", "c"), ("c", "b"), ("b", "a"), ("a/b", "default"), ("a", "B")]
)
def test_barriers_of_another_job_or_name_are_apart(daemon, spawn, other):
    puppet = spawn()
    puppet.ok("open", job="a", name="b", rank=0, ranks=2)
    puppet.ok("open", job=other[0], name=other[1], rank=1, ranks=2, h=1)
    puppet.ok("arrive")
    puppet.ok("arrive", h=1)
    puppet.call("try_await", token=1).expect("PENDING")


def test_a_taken_seat_is_refused_naming_its_holder(open_ranks, spawn):
    holder, _ = ranks = open_ranks(2)
    for claimant in (spawn(), holder):
        claimant.call("open", h=1, rank=0, ranks=2).expect("TAKEN", "rank 0", str(holder.pid))
    wait_all(ranks)


def test_of_many_claims_at_once_one_gets_the_seat(daemon, spawn):
    puppets = [spawn() for _ in range(3)]
    replies = results(
        puppet.send("open", h=h, rank=0, ranks=2, thread=1) for h in range(4) for puppet in puppets
    )
    assert sorted(reply.code for reply in replies) == ["MUSTER_E_TAKEN"] * 11 + ["MUSTER_OK"]


@pytest.mark.parametrize(
    ("option", "first", "second"),
    [("ranks", 12, 34), ("ranks", 34, 12), ("channels", 12, 34), ("first_generation", 12, 34)],
)
def test_shapes_that_disagree_are_refused_with_both(open_ranks, spawn, option, first, second):
    (opener,) = open_ranks(1, **{"ranks": 2, option: first})
    joiner = spawn()
    refused = joiner.call("open", **{"rank": 1, "ranks": 2, option: second})
    refused.expect("MISMATCH", str(first), str(second))
    joiner.ok("open", **{"rank": 1, "ranks": 2, option: first})
    opener.ok("check")


@pytest.mark.parametrize("what", ["nothing", "a_stale_socket", "a_file"])
def test_without_a_daemon_the_error_names_the_socket(spawn, folder, what):
    path = folder / "muster.sock"
    if what == "a_file":
        path.touch()
    if what == "a_stale_socket":
        with socket.socket(socket.AF_UNIX) as stale:
            stale.bind(str(path))
    reply = spawn(env={"MUSTER_SOCKET": path}).call("open", rank=0, ranks=1)
    reply.expect("NO_DAEMON", str(path), "start musterd")


def test_a_socket_that_speaks_something_else_is_no_daemon(spawn, folder):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(folder / "other.sock"))
        server.listen()
        server.settimeout(60)
        opening = spawn().send("open", rank=0, ranks=1, socket=folder / "other.sock")
        with server.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            opening.expect("NO_DAEMON", "other.sock")


def test_the_socket_option_beats_the_variable(daemon, spawn, folder):
    puppet = spawn(env={"MUSTER_SOCKET": folder / "nothing.sock"})
    puppet.ok("open", rank=0, ranks=1, socket=daemon.socket)


@pytest.mark.no_asan("its runtime needs descriptors of its own")
@pytest.mark.no_tsan("its runtime needs descriptors of its own")
@pytest.mark.parametrize("limit", [3, 4])  # It runs out at the socket, or at the segment.
def test_an_open_that_ran_out_of_descriptors_can_be_repeated(open_ranks, spawn, limit):
    (peer,) = open_ranks(1, ranks=2)
    waiting = peer.send("wait")
    puppet = spawn()
    puppet.ok("ping")
    _, most = resource.prlimit(puppet.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(puppet.pid, resource.RLIMIT_NOFILE, (limit, most))
    puppet.call("open", rank=1, ranks=2).expect("LIMIT", "ulimit -n")
    resource.prlimit(puppet.pid, resource.RLIMIT_NOFILE, (64, most))
    puppet.ok("open", rank=1, ranks=2)
    assert puppet.ok("wait").release == waiting.expect("OK").release


def test_a_null_handle_is_refused_by_every_call(spawn):
    puppet = spawn()
    refusing = "wait arrive await try_await drop arrivals check verdict abort merge info channel"
    for command in [*refusing.split(), "reset"]:
        puppet.call(command).expect("INVALID", "NULL")
    puppet.ok("cancel")
    puppet.ok("close")


def test_arrivals_need_a_pass_and_room_for_every_rank(open_ranks):
    ranks = open_ranks(2)
    ranks[0].call("arrivals").expect("INVALID", "passed")
    wait_all(ranks)
    ranks[0].call("arrivals", room=1).expect("INVALID", "room for 2")
    assert len(ranks[0].ok("arrivals", room=2).stamps) == 2


def test_each_thread_has_its_own_last_error(spawn):
    puppet = spawn()
    error = puppet.call("wait").expect("INVALID").error
    assert puppet.ok("names", thread=1).last_error == ""
    puppet.call("open", rank=9, ranks=1, thread=1).expect("INVALID")
    assert puppet.ok("names").last_error == error


def test_codes_and_modes_keep_their_numbers_and_names(spawn):
    errors = "TIMEOUT DIED LEFT ABORTED MISMATCH INVALID TAKEN NO_DAEMON DENIED LIMIT GPU"
    errors += " UNSUPPORTED BROKEN CANCELLED"
    codes = ["MUSTER_OK", "MUSTER_PENDING", *(f"MUSTER_E_{name}" for name in errors.split())]
    puppet = spawn()
    names = [puppet.ok("names", value=value) for value in range(len(codes))]
    assert [each.code_name for each in names] == codes
    modes = [each.mode_name for each in names[:6]]
    assert modes == ["auto", "host", "peer", "pinned", "parked", "mixed"]
    for value in (-1, 1000):
        unknown = puppet.ok("names", value=value)
        assert unknown.code_name not in ["", *codes] and unknown.mode_name == "unknown"
