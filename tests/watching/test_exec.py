"""`muster exec` stands in for its command, and tells the job's log what is wrong."""

import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import BUILD, wait_until
from harness.build import MUSTER
from harness.cli import is_gone, muster, read_line, read_rest
from harness.cluster import Relay
from harness.watching import wait_for_job, watch

SOON = pytest.mark.daemon_config({"warn_after": "200ms"})
PRELOADS = [
    pytest.mark.no_asan("it preloads an adapter into a shell"),
    pytest.mark.no_tsan("it preloads an adapter into a shell"),
]
HEEDING = ["env", "--default-signal"]  # The test run itself may ignore some.
EXEC = [*HEEDING, MUSTER, "exec", "--no-watch", "--"]
LOST = "the job runs on, but nothing is watched until musterd answers"


def preloads(test):
    return PRELOADS[0](PRELOADS[1](test))


def shell(script, *options, **run):
    return muster("exec", *options, "--", "sh", "-c", script, **run)


@pytest.fixture
def start(cleanup):
    """start(script) gives the wrapper, and the first line that the script printed."""

    def start_script(script):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        wrapper = cleanup.enter_context(subprocess.Popen([*EXEC, "sh", "-c", script], **pipes))
        cleanup.callback(wrapper.kill)
        return wrapper, read_line(wrapper.stdout).split()

    return start_script


@pytest.fixture
def wrapped(spawn):
    """Gives each rank a `muster exec` of its own, as `mpirun muster exec` does."""

    def start_rank(rank, size, **env):
        env = {"MUSTER_JOB": "j", "MUSTER_RANK": rank, "MUSTER_RANKS": size, **env}
        return watch(spawn(prefix=EXEC, env=env), rank, size)

    return start_rank


def logs(ranks):
    return "".join(rank.stderr() for rank in ranks)


def test_input_output_and_the_end_are_the_commands(daemon):
    done = shell("cat; echo complaint >&2; exit 7", "--no-watch", input="text\n", status=7)
    assert (done.stdout, done.stderr) == ("text\n", "complaint\n")
    shell("kill -USR2 $$", "--no-watch", status=-signal.SIGUSR2)
    assert "absent" in muster("exec", "--no-watch", daemon.folder / "absent", status=127).stderr
    muster("exec", "--no-watch", daemon.folder, status=126)
    muster("exec", status=2)


def test_signals_are_passed_on_and_nothing_is_left(daemon, start):
    script = 'for s in HUP INT USR1 ALRM TERM; do trap "echo $s" $s; done; echo $$ $MUSTER_EXEC'
    wrapper, (command, _, monitor, _) = start(f"{script}; while :; do read line; done")
    for name in ("HUP", "INT", "USR1", "ALRM", "TERM"):
        wrapper.send_signal(getattr(signal, f"SIG{name}"))
        assert read_line(wrapper.stdout) == f"{name}\n"
    wrapper.kill()
    wait_until(lambda: is_gone(int(command)) and is_gone(int(monitor)))


def test_a_stream_that_the_command_closes_is_closed(daemon, start):
    wrapper, _ = start("echo ready; exec >&-; read line")
    assert read_rest(wrapper.stdout) == "" and wrapper.poll() is None


def test_the_terminal_is_the_commands_and_ctrl_c_comes_once(daemon, cleanup):
    screen, terminal = pty.openpty()
    shown = cleanup.enter_context(open(screen, "r+b", buffering=0))  # noqa: SIM115
    script = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGUSR1})
print("read", input())
while True:
    got = signal.sigwaitinfo({signal.SIGINT, signal.SIGUSR1})
    print("got", got.si_signo, flush=True)
"""
    command = ["setsid", "--ctty", *EXEC, sys.executable, "-c", script]
    wrapper = subprocess.Popen(command, stdin=terminal, stdout=terminal)
    cleanup.callback(wrapper.wait)
    cleanup.callback(wrapper.kill)
    os.close(terminal)
    shown.write(b"this\n")
    assert [read_line(shown), read_line(shown)] == ["this\r\n", "read this\r\n"]
    wrapper.send_signal(signal.SIGSTOP)  # So that a second SIGINT could not merge with the first.
    shown.write(b"\x03")
    assert f"got {signal.SIGINT:d}" in read_line(shown)
    wrapper.send_signal(signal.SIGUSR1)
    wrapper.send_signal(signal.SIGCONT)
    assert f"got {signal.SIGUSR1:d}" in read_line(shown)


def test_it_starts_a_daemon_and_an_inner_exec_adds_nothing(folder, monkeypatch):
    monkeypatch.setenv("MUSTER_SOCKET", str(folder / "muster.sock"))
    inner = f"\"{MUSTER}\" exec --no-watch sh -c 'echo $MUSTER_EXEC'"
    outer, nested = shell(f"echo $MUSTER_EXEC; {inner}", "--no-watch", status=0).stdout.splitlines()
    assert outer == nested and is_gone(int(outer.split()[1]))
    muster("status", status=0)
    monkeypatch.setenv("MUSTER_EXEC", f"abc {os.getpid()} 1")  # As if from another host.
    assert not shell("echo $MUSTER_EXEC", "--no-watch").stdout.startswith("abc ")


@preloads
def test_the_adapters_displace_nothing(daemon, folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "mine")
    show = "echo $NCCL_PROFILER_PLUGIN; echo $MUSTER_WATCHES_NCCL; echo $PYTHONPATH"
    done = shell(f"\"{MUSTER}\" exec sh -c '{show}'", status=0)
    adapters = BUILD.resolve() / "adapters"
    assert done.stdout.split() == [f"{adapters}/libmuster-nccl.so", "1", f"mine:{adapters}/python"]
    assert done.stderr.count("no collective was watched") == 1

    (folder / "libnccl-profiler.so").touch()
    (folder / "nccl.conf").write_text("NCCL_PROFILER_PLUGIN=theirs\n")
    for name, value, plugin in [
        ("NCCL_PROFILER_PLUGIN", "theirs", "theirs"),
        ("LD_LIBRARY_PATH", folder, ""),
        ("NCCL_CONF_FILE", folder / "nccl.conf", ""),
    ]:
        done = shell(show, env={**os.environ, name: str(value)}, status=0)
        assert done.stdout.splitlines()[:2] == [plugin, ""]
        assert done.stderr.count("it loads one profiler plugin") == 1


def test_without_a_daemon_the_command_runs(folder):
    alone = shutil.copy(MUSTER, folder)
    env = {**os.environ, "LD_LIBRARY_PATH": str(BUILD / "client")}
    done = muster("exec", "echo", "ran", program=Path(alone), env=env, status=0)
    assert done.stdout == "ran\n" and done.stderr.count("\n") == 1
    assert f"{LOST}: cannot find musterd" in done.stderr


def test_a_stopped_daemon_or_monitor_holds_back_no_signal_and_no_exit(daemon, start):
    first, _ = start("echo ready; exec cat")
    second, (_, monitor, _) = start("echo $MUSTER_EXEC; exec cat")
    daemon.stop()
    os.kill(int(monitor), signal.SIGSTOP)
    for wrapper in (first, second):
        wrapper.terminate()
    assert read_rest(first.stderr).count(LOST) == 1
    wait_until(lambda: first.poll() == second.poll() == -signal.SIGTERM)
    assert is_gone(int(monitor))


@SOON
def test_many_execs_tell_once_of_a_lost_daemon_a_stall_and_the_end(daemon, wrapped):
    ranks = [wrapped(rank, 3) for rank in range(3)]
    daemon.kill()
    wait_until(lambda: LOST in logs(ranks))
    daemon.start()
    wait_for_job(daemon, lambda job: sum(rank.has_monitor for rank in job.ranks) == 3)
    for rank in ranks:
        rank.ok("notice", text="no hooks")
    ranks[0].ok("enter")
    ranks[2].ok("enter")
    wait_until(lambda: "muster: Job j is stuck because of rank 1" in logs(ranks))
    ranks[1].ok("fail", reason="ValueError: bad batch")
    for rank in (ranks[1], ranks[0], ranks[2]):
        rank.send("exit", status=3)
        assert rank.wait_exit() == 3
    for phrase in (LOST, "muster: no hooks", "is stuck", 'rank 1 went first, with "ValueError'):
        assert logs(ranks).count(phrase) == 1, logs(ranks)


def test_across_hosts_one_exec_tells_of_a_stall(store, start_daemon, wrapped, cleanup):
    relay = Relay(store)
    cleanup.callback(relay.close)
    keys = [{"address": relay.address, "host_name": f"host{index}"} for index in range(2)]
    hosts = [start_daemon({"warn_after": "200ms", "store": own}) for own in keys]
    ranks = [wrapped(rank, 2, MUSTER_SOCKET=host.socket) for rank, host in enumerate(hosts)]
    for host in hosts:
        wait_for_job(host, lambda job: job.clock_error_us < 2**32 - 1)
    ranks[0].ok("enter", no_end=1)
    wait_until(lambda: "is stuck because of rank 1 on host1" in logs(ranks))
    wait_for_job(hosts[1], lambda job: job.ranks[0].stacks and job.ranks[0].still_ms > 2600)
    assert logs(ranks).count("is stuck") == 1, logs(ranks)


@SOON
def test_an_attached_monitor_lives_as_long_as_its_process(daemon, spawn, folder):
    rank = spawn(env={"MUSTER_JOB": "j"})
    log = folder / "log"
    with log.open("w") as stderr:
        value = subprocess.check_output([MUSTER, "exec", "--attach", str(rank.pid)], stderr=stderr)
    rank.ok("setenv", name="MUSTER_EXEC", value=value.strip())
    watch(rank, 0, 1).ok("enter")
    wait_until(lambda: "Job j is stuck" in log.read_text())
    rank.kill()
    wait_until(lambda: is_gone(int(value.split()[1])))
    assert "rank 0 went first" in log.read_text()
    muster("exec", "--attach", rank.pid, status=2)


def test_an_install_with_no_adapter_for_mpi_says_so_at_the_start(
    daemon, folder, cleanup, monkeypatch
):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(BUILD / "client"))
    (folder / "bin").mkdir()
    alone = shutil.copy(MUSTER, folder / "bin")
    (launcher := folder / "mpirun").symlink_to(shutil.which("cat"))
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    job = cleanup.enter_context(subprocess.Popen([alone, "exec", "--", launcher], **pipes))
    assert "MPI is not watched" in read_line(job.stderr)
