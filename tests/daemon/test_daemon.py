"""musterd as a process: starting, stopping, its files, and what it costs."""

import os
import resource
import shutil
import signal
import socket
import subprocess
import time

import pytest

from harness import DEADLINE_S, MUSTERD, Daemon, results, wait_all, wait_until
from harness.daemon import listener_pid
from harness.inspection import (
    ALICE,
    barriers,
    is_sanitized,
    needs_root,
    notes_folder,
    settled_descriptors,
    status_number,
    wait_for_descriptors,
    wait_for_no_notes,
)
from harness.wire import Wire


def musterd(*arguments, **run):
    return subprocess.run(
        [MUSTERD, *arguments], capture_output=True, text=True, timeout=DEADLINE_S, **run
    )


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_it_stops_cleanly_and_leaves_no_file(daemon, open_ranks, number):
    for rank in open_ranks(2):
        rank.ok("close")
    assert barriers(daemon) == []
    assert daemon.kill(number) == 0
    assert [path.name for path in daemon.folder.iterdir()] == [daemon.log_path.name]


@pytest.mark.parametrize("state", ["running", "stopped", "without its notes"])
def test_a_second_daemon_refuses_and_disturbs_nothing(daemon, open_ranks, state):
    if state == "stopped":
        daemon.stop()
    elif state == "without its notes":
        notes_folder(daemon).rmdir()
    second = musterd("--socket", daemon.socket)
    assert second.returncode == 1
    assert f"another daemon is already running on {daemon.socket}" in second.stderr
    daemon.resume()
    wait_all(open_ranks(2))


def test_the_lock_keeps_a_second_daemon_out_when_the_socket_is_gone(daemon):
    daemon.socket.unlink()
    assert "another daemon" in musterd("--socket", daemon.socket).stderr


@pytest.mark.parametrize("with_folder", [False, True])
def test_it_listens_again_when_its_socket_is_deleted(daemon, open_ranks, spawn, with_folder):
    (first,) = open_ranks(1, ranks=2)
    if with_folder:
        shutil.rmtree(notes_folder(daemon))
    daemon.socket.unlink()
    wait_until(lambda: listener_pid(daemon.socket) == daemon.pid, "it to listen again")
    second = spawn()
    second.ok("open", rank=1, ranks=2)
    wait_all([first, second])


@pytest.mark.parametrize("ending", ["by itself", "by SIGTERM"])
def test_it_gives_way_to_a_successor_and_leaves_that_socket(
    daemon, open_ranks, spawn, cleanup, ending
):
    (first,) = open_ranks(1, ranks=2)
    daemon.stop()
    shutil.rmtree(daemon.folder)
    daemon.folder.mkdir()
    successor = Daemon(daemon.folder)
    cleanup.callback(successor.close)
    if ending == "by SIGTERM":
        daemon.signal(signal.SIGTERM)
    daemon.resume()
    assert daemon.wait_exit() == 0
    assert listener_pid(daemon.socket) == successor.pid
    successor.wait_for_barrier(total_count=2)
    second = spawn()
    second.ok("open", rank=1, ranks=2)
    wait_all([first, second])


def test_a_stale_socket_is_replaced(daemon, open_ranks):
    daemon.kill()
    assert daemon.socket.is_socket()
    daemon.start()
    wait_all(open_ranks(2))


def test_a_file_that_is_no_socket_is_left_alone(folder):
    path = folder / "precious"
    path.write_text("data")
    done = musterd("--socket", path)
    assert done.returncode == 1 and "is no socket" in done.stderr
    assert path.read_text() == "data"
    assert not list(folder.glob("precious.*"))


def test_a_notes_folder_that_others_can_write_is_refused(folder):
    (folder / "s.notes").mkdir()
    (folder / "s.notes").chmod(0o777)
    done = musterd("--socket", folder / "s")
    assert done.returncode == 1 and "must be this user's alone" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "phrase"),
    [
        (["--sockit", "x"], 2, "--sockit is no option"),
        (["--socket"], 2, "--socket needs a value"),
        (["start"], 2, "unexpected argument start"),
        (["--socket", ""], 1, "has 0 bytes"),
        (["--socket", "x" * 108], 1, "has 108 bytes; choose one of 1 to 107"),
        (["--socket", "no/such/folder/s"], 1, "cannot make the folder no/such/folder"),
    ],
)
def test_wrong_usage_gets_one_line(folder, arguments, status, phrase):
    done = musterd(*arguments, cwd=folder)
    assert (done.returncode, done.stderr.count("\n")) == (status, 1)
    assert phrase in done.stderr


def test_the_socket_comes_from_the_flag_the_config_or_the_variable(folder):
    config = folder / "config.yaml"
    config.write_text(f"socket: {folder}/config\n")
    flag = ["--socket", f"{folder}/flag"]
    assert f"socket: {os.environ['MUSTER_SOCKET']}\n" in musterd("--check").stdout
    assert f"socket: {folder}/config\n" in musterd("--check", "--config", config).stdout
    assert f"socket: {folder}/flag\n" in musterd("--check", "--config", config, *flag).stdout


@needs_root
def test_a_users_own_socket_lies_in_a_private_folder(folder, cleanup):
    runtime = folder / "runtime"
    runtime.mkdir()
    os.chown(runtime, ALICE, ALICE)
    env = {**os.environ, "XDG_RUNTIME_DIR": str(runtime), "MUSTER_SOCKET": ""}
    try:
        assert str(runtime) in musterd("--check", env=env, user=ALICE).stdout
    except PermissionError:
        pytest.skip("other users cannot reach the build")
    own = subprocess.Popen([MUSTERD], env=env, user=ALICE)
    cleanup.callback(own.kill)
    wait_until((runtime / "muster" / "muster.sock").is_socket, "the user's socket")
    assert (runtime / "muster").stat().st_mode & 0o777 == 0o700
    own.terminate()
    assert own.wait(DEADLINE_S) == 0

    (runtime / "muster").chmod(0o755)
    assert "is not yours alone" in musterd(env=env, user=ALICE).stderr


def test_it_raises_its_limit_on_open_files(start_daemon):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    daemon = start_daemon(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard)))
    assert resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE) == (hard, hard)


def test_a_log_that_nobody_reads_holds_nothing_up(folder, cleanup):
    path = folder / "s"
    process = cleanup.enter_context(
        subprocess.Popen([MUSTERD, "--socket", path], stderr=subprocess.PIPE)
    )
    cleanup.callback(process.terminate)
    assert b"listens" in process.stderr.readline()

    def abort_one():
        with Wire(path) as wire:
            wire.open().expect("OK")
            wire.call(abort={"job": "default", "reason": "\1" * 255}).expect("OK")

    for _ in range(200):  # Each logs a kilobyte, and a pipe holds 64.
        abort_one()
    os.set_blocking(process.stderr.fileno(), False)
    process.stderr.read()
    abort_one()
    assert b"lines were lost" in process.stderr.read()


def test_with_no_barrier_it_is_small_and_never_wakes(daemon, open_ranks):
    for rank in open_ranks(2):
        rank.ok("close")
    open_ranks(1, ranks=2)[0].kill()  # What remains for a slow starter needs no watching.
    with socket.socket(socket.AF_UNIX) as idle:
        idle.connect(str(daemon.socket))

        def sleeps_through_many_ticks():
            before = status_number(daemon, "voluntary_ctxt_switches")
            time.sleep(1.1)  # That nothing happens can only be seen over time.
            return status_number(daemon, "voluntary_ctxt_switches") == before

        wait_until(sleeps_through_many_ticks, "musterd to fall asleep")
    assert is_sanitized(daemon) or status_number(daemon, "VmRSS") < 10 * 1024


def test_ten_thousand_cycles_leave_nothing_behind(daemon, spawn):
    survivor = spawn()

    def cycles(hundreds):
        for _ in range(hundreds):
            for reply in results(
                survivor.send(command, **options)
                for number in range(99)
                for command, options in [
                    ("open", {"name": f"n{number}", "rank": 0, "ranks": 1}),
                    ("wait", {}),
                    ("close", {}),
                ]
            ):
                reply.expect("OK")
            victim = spawn()
            victim.ok("open", rank=1, ranks=2)
            survivor.ok("open", rank=0, ranks=2)
            wait_all([survivor, victim])
            victim.kill()
            victim.close()
            survivor.call("wait").expect("DIED")
            survivor.ok("close")

    held = settled_descriptors(daemon)
    cycles(1)
    # The first incident starts the threads that write them, whose stacks count as data.
    wait_until(lambda: any(p.is_file() for p in daemon.state_dir.rglob("*")), "the first incident")
    memory_kib = status_number(daemon, "VmData")
    cycles(100)
    wait_for_descriptors(daemon, held)
    assert barriers(daemon) == []
    wait_for_no_notes(daemon)
    with open(f"/proc/{daemon.pid}/maps") as maps:
        assert "memfd:muster" not in maps.read()
    # The smallest allocation, lost in every cycle, would come to 312 KiB. The heap's spare room
    # comes and goes by up to 200.
    assert is_sanitized(daemon) or status_number(daemon, "VmData") < memory_kib + 300
