"""Programs that close their streams or descriptors, end their main thread, or ignore codes."""

import os
import subprocess
from pathlib import Path

import pytest

from harness import DEADLINE_S, MUSTER, MUSTERD, program, wait_until
from harness.daemon import listener_pid
from harness.docs import INCLUDES

NO_STREAMS = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]


@pytest.fixture
def start(cleanup):
    def start_program(*command):
        process = subprocess.Popen(command)
        cleanup.callback(process.wait)
        cleanup.callback(process.kill)
        return process

    return start_program


@pytest.fixture
def peer(daemon, spawn):
    """Rank 1 for tests/programs/awkward_rank.c."""
    puppet = spawn()
    puppet.ok("open", job="awkward", rank=1, ranks=2)
    return puppet


def await_deed(peer):
    peer.ok("mark_wait", rank=0, label="done", limit_ms=int(1000 * DEADLINE_S))


def streams(process):
    return {os.readlink(f"/proc/{process.pid}/fd/{fd}") for fd in range(3)}


def test_what_a_rank_without_streams_prints_reaches_no_barrier(daemon, peer, start):
    start(*NO_STREAMS, program("awkward_rank"), "print")
    await_deed(peer)
    peer.call("try_await", token=peer.ok("arrive").token, limit_ms=20).expect("PENDING")
    (barrier,) = daemon.barriers()
    assert (barrier["missing"], barrier["verdict"]) == ([0], None)


def test_no_descriptor_of_the_daemon_or_the_command_is_a_standard_stream(folder, start):
    socket = folder / "muster.sock"
    daemon = start(*NO_STREAMS, MUSTERD, "--socket", socket)
    wait_until(lambda: listener_pid(socket))
    command = start(*NO_STREAMS, MUSTER, "wait", "--rank=0", "-n2", "--socket", socket)
    wait_until(lambda: "memfd" in Path(f"/proc/{command.pid}/maps").read_text())
    assert streams(daemon) == streams(command) == {"/"}, (
        "a placeholder that takes no reads or writes"
    )


@pytest.mark.no_tsan("it reports the descriptors that the program closes")
def test_a_program_may_close_all_descriptors(daemon, peer, start):
    rank = start(program("awkward_rank"), "closefrom")
    await_deed(peer)
    (thread,) = [t for t in Path(f"/proc/{rank.pid}/task").iterdir() if t.name != str(rank.pid)]

    def sleeps():
        return int((thread / "status").read_text().split("voluntary_ctxt_switches:")[1].split()[0])

    before = sleeps()
    wait_until(lambda: sleeps() > before + 2, "the library's thread to sleep")
    assert daemon.barriers()[0]["seats"][0]["state"] == "running"
    peer.ok("wait")
    assert rank.wait(DEADLINE_S) == 0, "the library used or closed a file of the program's"


@pytest.mark.no_tsan("it has a thread of its own, which never ends")
def test_the_process_ends_with_the_programs_last_thread(peer, start):
    rank = start(program("awkward_rank"), "pthread_exit")
    peer.ok("wait")
    assert rank.wait(DEADLINE_S) == 0
    peer.call("wait").expect("DIED", "rank 0")


@pytest.mark.parametrize("language", ["c", "c++"])
def test_the_compiler_warns_of_an_ignored_code(language):
    calls = ["open(0, &b)", "wait(b, 0, 0)", "arrive(b, 0, &t)", "await(b, t, 0)", "check(b)"]
    calls += ["sum(b, 1, &n)", "split(b, 0, 0, &b)"]
    source = "#include <muster.h>\nvoid f(muster_barrier *b, muster_token t, int64_t n) {\n"
    source += "".join(f"muster_{call};\n" for call in calls) + "}\n"
    command = ["cc", "-x", language, "-c", "-o", os.devnull, *INCLUDES, "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=True)
    assert done.stderr.count("-Wunused-result") == len(calls), done.stderr
