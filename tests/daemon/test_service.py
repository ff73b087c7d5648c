"""The daemon as a service. The test plays the service manager and the journal; tools/guest runs
the units under the real ones."""

import os
import re
import resource
import shutil
import signal
import socket
import subprocess

import pytest

from harness import BUILD, DEADLINE_S, MUSTERD, ROOT, Daemon, wait_all, wait_until
from harness.inspection import ALICE, BOB, needs_root
from harness.metrics import metrics, wait_for_metric
from harness.namespace import in_namespace
from harness.wire import Wire, frame, opening

needs_libsystemd = pytest.mark.skipif(
    b"libsystemd" not in MUSTERD.read_bytes(), reason="built without systemd"
)
needs_analyze = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")

# Moves stdin to where a service manager puts the socket.
ACTIVATE = ["sh", "-c", 'LISTEN_FDS=1 LISTEN_PID=$$ exec "$@" 3<&0 </dev/null', "sh"]


@pytest.fixture
def listen(folder, cleanup):
    def start(name, kind):
        server = cleanup.enter_context(socket.socket(socket.AF_UNIX, kind))
        server.settimeout(DEADLINE_S)
        server.bind(str(folder / name))
        if kind == socket.SOCK_STREAM:
            server.listen()
        return server

    return start


@pytest.fixture
def launch(folder, cleanup):
    def start(prefix, *arguments, **popen):
        command = [*prefix, MUSTERD, "--state-dir", folder / "state", *arguments]
        process = cleanup.enter_context(subprocess.Popen(command, **popen))
        cleanup.callback(process.terminate)
        return process

    return start


def fields(server):
    pairs = [line.split("=", 1) for line in server.recv(1 << 16).decode().splitlines()]
    assert len(dict(pairs)) == len(pairs), f"a field came twice: {pairs}"
    return dict(pairs)


@needs_libsystemd
def test_a_passed_socket_serves_those_who_came_first_and_outlives_the_daemon(listen, launch, spawn):
    server = listen("passed.sock", socket.SOCK_STREAM)
    ranks = [spawn(env={"MUSTER_SOCKET": server.getsockname()}) for _ in range(2)]
    for rank, puppet in enumerate(ranks):
        opened = puppet.send("open", rank=rank, ranks=2)
        daemon = launch(ACTIVATE, stdin=server)
        opened.expect("OK")
        daemon.terminate()
        assert daemon.wait(DEADLINE_S) == 0
    wait_all(ranks)


@needs_libsystemd
def test_a_passed_socket_of_the_wrong_kind_is_refused(listen, launch):
    daemon = launch(ACTIVATE, stdin=listen("wrong", socket.SOCK_DGRAM), stderr=subprocess.PIPE)
    assert b"ListenStream=" in daemon.communicate(timeout=DEADLINE_S)[1]
    assert daemon.returncode == 1


@needs_libsystemd
def test_the_manager_hears_of_readiness_reloads_and_the_stop(listen, launch, monkeypatch):
    manager = listen("notify", socket.SOCK_DGRAM)
    monkeypatch.setenv("NOTIFY_SOCKET", manager.getsockname())
    daemon = launch([])
    assert fields(manager) == {"READY": "1"}
    Wire(os.environ["MUSTER_SOCKET"]).close()
    daemon.send_signal(signal.SIGHUP)
    assert fields(manager).keys() == {"RELOADING", "MONOTONIC_USEC"}
    assert fields(manager)["READY"] == "1"
    daemon.terminate()
    assert fields(manager) == {"STOPPING": "1"}


@needs_libsystemd
def test_an_idle_daemon_feeds_the_watchdog(listen, launch, monkeypatch):
    manager = listen("notify", socket.SOCK_DGRAM)
    monkeypatch.setenv("NOTIFY_SOCKET", manager.getsockname())
    monkeypatch.setenv("WATCHDOG_USEC", "30000")
    launch([])
    assert [fields(manager) for _ in range(4)] == [{"READY": "1"}] + [{"WATCHDOG": "1"}] * 3
    manager.close()


@pytest.fixture
def journal(folder, listen, launch):
    """The test's own socket, at the journal's path in the daemon's mount namespace."""
    server = listen("journal", socket.SOCK_DGRAM)
    setup = "mount -t tmpfs none /run; mkdir -p /run/systemd/journal"
    setup += f"; ln -s {server.getsockname()} /run/systemd/journal/socket"
    with (folder / "stderr").open("w") as stderr:
        about = os.fstat(stderr.fileno())
        stream = f"JOURNAL_STREAM={about.st_dev}:{about.st_ino}"
        launch([*in_namespace(setup), "env", stream], stderr=stderr)
    assert fields(server)["PRIORITY"] == "6"
    return server


def test_the_journal_gets_fields_that_users_cannot_forge(journal, folder):
    job = "train\nPRIORITY=0"
    with Wire(os.environ["MUSTER_SOCKET"]) as wire:
        wire.open(job=job, name="step").expect("OK")
        wire.call(abort={"job": job, "reason": "why\nnot"}).expect("OK")
    entry = fields(journal)
    assert r"why\x0anot" in entry.pop("MESSAGE")
    assert entry == {
        "SYSLOG_IDENTIFIER": "musterd",
        "PRIORITY": "4",
        "MUSTER_EVENT": "broken",
        "MUSTER_UID": "0",
        "MUSTER_JOB": r"train\x0aPRIORITY=0",
        "MUSTER_NAME": "step",
        "MUSTER_GENERATION": "1",
        "MUSTER_CODE": "MUSTER_E_ABORTED",
    }
    assert (folder / "stderr").read_text() == ""


def test_a_journal_that_is_behind_holds_up_nothing(journal):
    for _ in range(2000):
        with Wire(os.environ["MUSTER_SOCKET"]) as wire:
            wire.open().expect("OK")
            wire.call(abort={"job": "default"}).expect("OK")
            if "\nmuster_log_lines_lost_total 0\n" not in wire.call(metrics={}).metrics:
                return
    pytest.fail("no line was counted as lost")


@pytest.mark.daemon_config("warn_after: 1h")
def test_a_reload_applies_to_what_is_open(daemon, open_ranks):
    ranks = open_ranks(2)
    wait = ranks[0].send("wait")
    assert daemon.reload("default_timeout: 9s\nwarn_after: 1ms")
    daemon.wait_for_barrier(state="late")
    ranks[1].ok("wait")
    wait.expect("OK")
    with Wire(daemon.socket) as wire:
        assert wire.open(name="new").opened.timeout_ms == 9000
    assert daemon.reload("")
    with Wire(daemon.socket) as wire:
        assert wire.open(name="newer").opened.timeout_ms == 600_000


@pytest.mark.daemon_config("default_timeout: 7s")
def test_a_bad_reload_keeps_every_old_setting(daemon):
    assert not daemon.reload("default_timeout: 9s\nwarn_afer: 1s")
    assert "2: warn_afer: no such key" in daemon.log()
    assert metrics(daemon)["config_last_reload_successful"] == 0
    with Wire(daemon.socket) as wire:
        assert wire.open().opened.timeout_ms == 7000
    assert daemon.reload("")
    assert metrics(daemon)["config_last_reload_successful"] == 1


def test_a_users_own_daemon_reads_the_users_file_and_cannot_move(folder, launch, monkeypatch):
    file, log = folder / "muster" / "musterd.yaml", folder / "log"
    file.parent.mkdir(0o700)
    file.write_text("default_timeout: 7s")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
    monkeypatch.setenv("MUSTER_SOCKET", str(folder / "muster" / "muster.sock"))
    with log.open("w") as stderr:
        daemon = launch([], stderr=stderr)
    wait_until(lambda: "listens" in log.read_text())
    file.write_text(f"socket: {folder}/elsewhere.sock")
    daemon.send_signal(signal.SIGHUP)
    wait_until(lambda: "socket: cannot change while musterd runs" in log.read_text())
    with Wire(os.environ["MUSTER_SOCKET"]) as wire:
        assert wire.open().opened.timeout_ms == 7000


@needs_root
@pytest.mark.no_asan("its leak check needs to trace the process")
def test_unread_segments_count_against_the_user_and_not_the_daemon(folder, cleanup):
    """Only an unprivileged daemon has a limit on descriptors under way: that on its open files."""
    uid, home = 100_000 + os.getpid(), folder / "home"
    home.mkdir()
    os.chown(home, uid, uid)
    try:
        daemon = Daemon(
            home,
            user=uid,
            group=uid,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)),
        )
    except PermissionError:
        pytest.skip("other users cannot reach the build")
    cleanup.callback(daemon.close)
    hoard = []
    with Wire(daemon.socket, BOB) as bob:
        for number in range(200):
            hoard.append(cleanup.enter_context(Wire(daemon.socket, ALICE)))
            hoard[-1].send(frame(open=opening(name=f"n{number}")))
            hoard[-1].socket.shutdown(socket.SHUT_WR)
            hoard[-1].socket.recv(1, socket.MSG_PEEK)
            bob.status()
        bob.open().expect("OK")
    hoard[-1].receive().expect("LIMIT", "file descriptors")
    for wire in hoard:
        wire.close()
    wait_for_metric(daemon, "connections", 1)


def analyze(folder, place, *arguments):
    """On a copy of the units that starts the build's musterd."""
    units = folder / "units"
    units.mkdir()
    shutil.copy(ROOT / place / "musterd.socket", units)
    text = (BUILD / place / "musterd.service").read_text()
    (units / "musterd.service").write_text(re.sub(r"=/\S+/musterd\b", f"={MUSTERD}", text))
    env = {**os.environ, "XDG_RUNTIME_DIR": str(folder), "LC_ALL": "C"}
    command = ["systemd-analyze", *arguments]
    return subprocess.run(
        command, cwd=units, env=env, capture_output=True, text=True, timeout=DEADLINE_S
    )


@needs_libsystemd
@needs_analyze
@pytest.mark.parametrize(("place", "scope"), [("systemd", "--system"), ("systemd/user", "--user")])
def test_systemd_finds_no_fault_in_the_units(folder, place, scope):
    done = analyze(
        folder, place, scope, "--man=no", "verify", "./musterd.service", "./musterd.socket"
    )
    assert done.returncode == 0 and "musterd" not in done.stdout + done.stderr, done.stderr


@needs_libsystemd
@needs_analyze
def test_the_system_unit_is_hardened(folder):
    done = analyze(folder, "systemd", "security", "--offline=true", "./musterd.service")
    assert float(re.search(r"Overall exposure level .*?: ([\d.]+)", done.stdout)[1]) < 2.5
