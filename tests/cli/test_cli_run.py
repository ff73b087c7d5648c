"""`muster run`: its ranks, the daemon that it starts, and what it leaves behind."""

import json
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest

from harness import BUILD, DEADLINE_S, MUSTER, wait_until
from harness.cli import is_gone, muster, read_line, read_rest
from harness.daemon import end_daemons_under, listener_pid

EXAMPLE = BUILD / "examples" / "host"
HEEDING = ["env", "--default-signal"]  # The tests may have been started with signals ignored.
# Rank 0 holds back until the input ends, while the others wait at the barrier.
HELD_JOB = f'echo $$; [ $MUSTER_RANK != 0 ] || read line; exec "{EXAMPLE}"'


@pytest.fixture(autouse=True)
def home(folder, own_world, monkeypatch):
    """The folder of the daemon's socket. It must be empty once that has ended."""
    path = folder / "home"
    path.mkdir()
    monkeypatch.setenv("MUSTER_SOCKET", str(path / "muster.sock"))
    monkeypatch.setenv("TMPDIR", str(path))
    yield path
    end_daemons_under(path)
    assert not [file for file in path.rglob("*") if not file.is_dir()]


@pytest.fixture
def start(home, cleanup):
    """start(ranks, script, *options) gives the run, and the number that each rank printed first."""

    def start_run(ranks, script, *options):
        run = subprocess.Popen(
            [*HEEDING, MUSTER, "run", "-n", str(ranks), *options, "--", "sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        cleanup.enter_context(run)
        cleanup.callback(run.kill)
        return run, [int(read_line(run.stdout)) for _ in range(ranks)]

    return start_run


def shell(ranks, script, *options, **keywords):
    return muster("run", "-n", ranks, *options, "--", "sh", "-c", script, **keywords)


def daemon_pid():
    return listener_pid(Path(os.environ["MUSTER_SOCKET"]))


def jobs():
    return [b["job"] for b in json.loads(muster("status", "--json", status=0).stdout)["barriers"]]


def finish(run):
    run.stdin.close()
    return run.wait(DEADLINE_S)


def test_ranks_get_their_place_and_a_job_of_their_own():
    script = "echo $MUSTER_RANK $MUSTER_RANKS $MUSTER_JOB"
    first, second = (sorted(shell(3, script, status=0).stdout.splitlines()) for _ in range(2))
    job = first[0].split()[2]
    assert first == [f"{rank} 3 {job}" for rank in range(3)]
    assert job not in second[0]


def test_the_example_meets_through_a_daemon_that_then_has_its_history():
    lines = muster("run", "-n", 4, EXAMPLE, status=0).stdout.splitlines()
    assert len(lines) == 12
    assert [line.split()[1] for line in sorted(set(lines))] == ["1", "2", "3"]
    (past,) = json.loads(muster("history", "--json", status=0).stdout)["barriers"]
    assert past["count"] == 3


def test_the_users_config_is_read(folder):
    config = folder / "user-config/muster/musterd.yaml"
    config.parent.mkdir(parents=True)
    config.write_text("default_timeout: soon\n")
    assert "default_timeout" in muster("run", "-n", 1, "true", status=3).stderr
    config.write_text("default_timeout: 50ms\n")
    done = shell(2, f'[ $MUSTER_RANK = 0 ] || exec "{EXAMPLE}"', status=1)
    assert "timed out at generation 1 after 50 ms" in done.stderr


def test_a_running_daemon_is_used_and_left_alone(daemon):
    before = set(daemon.folder.iterdir())
    assert shell(1, "echo $MUSTER_SOCKET", status=0).stdout == f"{daemon.socket}\n"
    assert daemon.is_alive()
    assert set(daemon.folder.iterdir()) == before


def test_only_rank_0_gets_the_input():
    done = shell(3, 'sed "s/^/$MUSTER_RANK /"', input="a\nb\n", status=0)
    assert done.stdout == "0 a\n0 b\n"


def test_closed_streams_become_empty_ones():
    muster("-c", '"$0" run -n 2 sh -c "cat && echo lost" <&- >&-', MUSTER, program="sh", status=0)


@pytest.mark.parametrize(("ending", "status"), [("exit 7", 7), ("kill -9 $$", 137)])
def test_a_failed_ranks_status_is_passed_on(ending, status):
    assert "rank 1 " in shell(3, f"[ $MUSTER_RANK != 1 ] || {ending}", status=status).stderr


def test_a_command_that_cannot_run_is_named_once(folder):
    assert muster("run", "-n", 4, folder / "absent", status=127).stderr.count("absent") == 1
    assert "Permission denied" in muster("run", "-n", 4, folder, status=126).stderr


def test_the_others_report_the_verdict_when_a_rank_dies(start):
    puppet = BUILD / "tests" / "programs" / "puppet"
    script = f'echo $$; [ $MUSTER_RANK != 0 ] || exec "{puppet}"; exec "{EXAMPLE}" 2>&1'
    run, _ = start(3, script, "--grace", "600")
    print("open id=1", file=run.stdin, flush=True)
    assert "OK" in read_line(run.stdout)
    seats = wait_until(
        lambda: [
            b["seats"]
            for b in json.loads(muster("status", "--json").stdout)["barriers"]
            if b["arrived_count"] == 2
        ]
    )[0]
    os.kill(seats[0]["pid"], signal.SIGKILL)
    assert run.wait(DEADLINE_S) == 137
    reports = read_rest(run.stdout).splitlines()
    assert len(reports) == 2
    assert all("rank 0" in report and "died" in report for report in reports)


def test_a_rank_that_fails_before_it_joins_is_named_to_those_who_wait(start):
    script = f'echo $$; [ $MUSTER_RANK != 0 ] || {{ read line; exit 5; }}; exec "{EXAMPLE}" 2>&1'
    run, _ = start(2, f"trap '' TERM; {script}", "--grace", "1")
    wait_until(jobs, "rank 1 to open")
    assert finish(run) == 5
    assert "rank 0 exited with status 5" in read_rest(run.stdout)


def test_ranks_that_outlast_the_grace_are_ended():
    done = shell(2, "[ $MUSTER_RANK = 0 ] || exit 3; exec sleep 600", "--grace", "0", status=3)
    assert "--grace" in done.stderr


def test_keep_going_leaves_the_others_alone(start):
    script = "echo $$; [ $MUSTER_RANK = 0 ] || exit 3; read line; echo finished"
    run, pids = start(2, script, "--grace", "0", "--keep-going")
    wait_until(
        lambda: any(not Path(f"/proc/{pid}").exists() for pid in pids), "rank 1 to be reaped"
    )
    assert finish(run) == 3
    assert read_rest(run.stdout) == "finished\n"


@pytest.mark.parametrize("name", ["TERM", "HUP", "USR1", "USR2"])
def test_signals_are_passed_on(start, name):
    run, _ = start(2, f"trap 'echo got; kill $!; exit 0' {name}; sleep 600 & echo $$; wait")
    run.send_signal(signal.Signals[f"SIG{name}"])
    assert run.wait(DEADLINE_S) == 0
    assert read_rest(run.stdout) == "got\ngot\n"


@pytest.mark.parametrize("is_slow", [False, True])
def test_ctrl_c_on_a_terminal_ends_the_ranks_and_the_command(cleanup, is_slow):
    screen, terminal = pty.openpty()
    shown = cleanup.enter_context(open(screen, "r+b", buffering=0))  # noqa: SIM115
    script = "read line; echo rank read $line; exec sleep 600"
    command = ["setsid", "--ctty", *HEEDING, MUSTER, "run", "-n", "1"]
    run = subprocess.Popen([*command, "sh", "-c", script], stdin=terminal, stdout=terminal)
    cleanup.callback(run.kill)
    os.close(terminal)
    shown.write(b"this\n")
    while "rank read this" not in read_line(shown):
        pass
    supervisor = int(Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text())
    if is_slow:  # The job is over before the command sees the signal.
        run.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, run.pid, os.WSTOPPED)
    shown.write(b"\003")
    wait_until(lambda: is_gone(supervisor))
    run.send_signal(signal.SIGCONT)
    assert run.wait(DEADLINE_S) == -signal.SIGINT


def test_what_ranks_leave_running_is_ended():
    script = "trap '' TERM; setsid sleep 600 >/dev/null 2>&1 & echo $!"
    pids = shell(2, script, status=0).stdout.split()
    assert [is_gone(int(pid)) for pid in pids] == [True, True]


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_no_rank_is_left_when_it_is_killed_itself(start, kill):
    run, pids = start(2, "setsid sleep 600 & echo $!; wait")
    kill(run.pid, signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, pids)), f"{pids} to end")


def test_no_rank_is_left_when_its_guard_is_killed(start):
    run, [supervisor, _] = start(2, "echo $PPID; exec sleep 600")
    os.kill(supervisor, signal.SIGKILL)
    assert run.wait(DEADLINE_S) == 137
    assert read_rest(run.stdout) == "", "the ranks have ended, or they would hold the pipe"


def test_overlapping_runs_share_a_daemon_that_status_sees(start):
    first, _ = start(2, HELD_JOB)
    second, _ = start(2, HELD_JOB)
    started = daemon_pid()
    wait_until(lambda: len(set(jobs())) == 2, "both jobs in status")
    assert finish(first) == 0
    assert read_rest(first.stdout).count("generation") == 6, "the daemon does not hold its output"
    assert finish(second) == 0
    assert daemon_pid() == started


def test_many_runs_come_and_go_at_once():
    loop = 'for i in 1 2 3 4; do "$0" run -n 2 "$1" >/dev/null || exit; done'
    loops = [subprocess.Popen(["sh", "-c", loop, MUSTER, EXAMPLE]) for _ in range(5)]
    assert [each.wait(3 * DEADLINE_S) for each in loops] == 5 * [0]


def test_a_daemon_that_died_is_replaced(start):
    first, _ = start(1, "echo $$; read line; true")
    started = daemon_pid()
    os.kill(started, signal.SIGKILL)
    wait_until(lambda: is_gone(started))
    muster("run", "-n", 2, EXAMPLE, status=0)
    assert finish(first) == 0


def test_a_socket_that_cannot_be_had_gives_way_to_a_fresh_one(home, monkeypatch):
    monkeypatch.setenv("MUSTER_SOCKET", str(home / "two" / "absent" / "muster.sock"))
    assert f"muster status --socket {home}/" in muster("run", "-n", 2, EXAMPLE, status=0).stderr


def test_a_file_in_the_sockets_place_is_kept(home):
    precious = home / "muster.sock"
    precious.write_text("data")
    assert "exists and is no socket" in muster("run", "-n", 2, EXAMPLE, status=0).stderr
    assert precious.read_text() == "data"
    precious.unlink()


def test_without_a_named_socket_the_users_own_is_used(home, monkeypatch):
    """In a mount namespace, so that a daemon of this machine is out of reach."""
    hide = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs none /run && "$@"']
    if subprocess.run([*hide, "sh", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    monkeypatch.delenv("MUSTER_SOCKET")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(home))
    script = f'echo $MUSTER_SOCKET; env -u MUSTER_SOCKET "{MUSTER}" status'
    run = [*hide[1:], "sh", MUSTER, "run", "-n", 1, "sh", "-c", script]
    done = muster(*run, program="unshare", status=0)
    assert done.stdout == f"{home}/muster/muster.sock\nNo barrier is open.\n"


def test_without_a_terminal_the_callers_stopped_processes_are_left_alone(home):
    """Linux hangs up on the stopped members of a process group that an exit leaves orphaned."""
    script = """
        sleep 600 >/dev/null & bystander=$!
        trap 'kill -KILL $bystander' EXIT
        state() { cut -d ' ' -f 3 /proc/$bystander/stat; }
        kill -STOP $bystander
        until [ "$(state)" = T ]; do :; done
        "$0" run -n 1 -- sleep 0.1
        state
    """
    done = subprocess.run(
        ["sh", "-c", script, MUSTER],
        start_new_session=True,
        stdout=subprocess.PIPE,
        text=True,
        timeout=DEADLINE_S,
        check=False,
    )
    assert done.stdout == "T\n"
