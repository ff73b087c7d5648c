"""`muster metrics`, the same over HTTP, and the alert rules."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from harness import DEADLINE_S, MUSTERD, ROOT, wait_all, wait_until
from harness.inspection import ALICE, needs_root
from harness.metrics import fetch, metrics, parse, reserve_port, wait_for_metric
from harness.wire import Wire

RULES = ROOT / "config" / "alerts.yaml"

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")


def promtool(*arguments, **run):
    done = subprocess.run(
        ["promtool", *arguments], capture_output=True, text=True, timeout=DEADLINE_S, **run
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def new_port(cleanup):
    if b"libmicrohttpd" not in MUSTERD.read_bytes():
        pytest.skip("built without HTTP")
    return lambda: cleanup.enter_context(reserve_port()).getsockname()[1]


def tcp_listeners(daemon):
    """As /proc shows them: "0100007F:1F90" is 127.0.0.1:8080."""
    held = set()
    for fd in Path(f"/proc/{daemon.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            held.add(str(fd.readlink()))
    rows = map(str.split, Path(f"/proc/{daemon.pid}/net/tcp").read_text().splitlines()[1:])
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in held]


@pytest.mark.daemon_config("warn_after: 50ms")
def test_they_follow_a_barrier_through_its_life(daemon, open_ranks, spawn):
    waiter, victim = open_ranks(2)
    wait_all([waiter, victim])
    wait_for_metric(daemon, 'barriers{state="idle"}', 1)
    spawn().call("open", rank=0, ranks=2).expect("TAKEN")
    late_before = metrics(daemon)["late_waits_total"]
    wait = waiter.send("wait")
    wait_for_metric(daemon, "late_waits_total", late_before + 1)
    found = metrics(daemon)
    assert (found["ranks"], found['barriers{state="late"}']) == (2, 1)
    assert 0.05 <= found["longest_wait_seconds"] < DEADLINE_S
    victim.kill()
    wait.expect("DIED")
    wait_for_metric(daemon, 'barriers{state="broken"}', 1)
    waiter.ok("close")
    wait_for_metric(daemon, "memory_bytes", 0)
    found = metrics(daemon)
    assert found["barriers_opened_total"] == found['barriers_broken_total{cause="died"}'] == 1
    assert found['requests_refused_total{cause="taken"}'] == 1
    assert found["ranks"] == found["longest_wait_seconds"] == 0


def test_generations_are_counted_with_the_spread_of_their_arrivals(daemon, open_ranks):
    ranks = open_ranks(2)
    ranks[1].ok("clock", offset_ns=-50 * 10**9)
    wait_all(ranks)
    ranks[1].ok("clock", offset_ns=0)
    for _ in range(4):
        wait_all(ranks)
    wait_all(open_ranks(1, name="alone"))
    wait_for_metric(daemon, "generations_total", 6)
    found = metrics(daemon)
    buckets = [found[f'arrival_spread_seconds_bucket{{le="{le}"}}'] for le in (10, 100, "+Inf")]
    assert (buckets, found["arrival_spread_seconds_count"]) == ([4, 5, 5], 5)
    assert 40 < found["arrival_spread_seconds_sum"] < 100


def test_the_series_are_fixed_and_hold_no_users_text(daemon, open_ranks):
    before = metrics(daemon).keys()
    (rank,) = open_ranks(1, job='secret"}\n', name="secret")
    rank.ok("abort", reason="secret")
    wait_for_metric(daemon, 'barriers_broken_total{cause="aborted"}', 1)
    assert metrics(daemon).keys() == before
    assert not re.search("secret|job=", daemon.cli("metrics").stdout)


@needs_root
def test_any_user_may_read_them(daemon):
    with Wire(daemon.socket, ALICE) as wire:
        assert parse(wire.call(metrics={}).expect("OK").metrics)["ranks"] == 0


def test_json_has_the_same_samples(daemon, open_ranks):
    open_ranks(3)
    samples = json.loads(daemon.cli("metrics", "--json").stdout)["metrics"]
    assert len(samples) == len(metrics(daemon))
    assert {"name": "muster_ranks", "labels": {}, "value": 3} in samples
    assert {"name": "muster_barriers", "labels": {"state": "idle"}, "value": 1} in samples


@needs_promtool
def test_promtool_accepts_them(daemon, open_ranks):
    wait_all(open_ranks(2))
    promtool("check", "metrics", input=daemon.cli("metrics").stdout)


@needs_promtool
def test_each_alert_fires_and_only_then():
    promtool("test", "rules", "alerts_test.yaml", cwd=ROOT / "tests/daemon")


def test_the_rules_use_real_series_and_the_manual_has_each(start_hosts):
    text = start_hosts(1)[0].cli("metrics").stdout
    used = re.findall(r'muster_\w+(?:\{\w+="\w+"\})?', RULES.read_text())
    assert used
    assert [series for series in used if f"\n{series}" not in text] == []
    manual = (ROOT / "docs/reference/service.md").read_text()
    assert [name for name in re.findall(r"TYPE (\w+)", text) if f"`{name}`" not in manual] == []


def test_no_port_is_open_unless_the_config_says_so(daemon):
    metrics(daemon)
    assert tcp_listeners(daemon) == []
    assert "microhttpd" not in Path(f"/proc/{daemon.pid}/maps").read_text()


def test_http_serves_them_on_loopback(start_daemon, new_port):
    port = new_port()
    daemon = start_daemon({"metrics": {"port": port}})
    assert tcp_listeners(daemon) == [f"0100007F:{port:04X}"]
    status, text = fetch(port)
    assert (status, parse(text).keys()) == (200, metrics(daemon).keys())
    assert fetch(port, method="HEAD") == (200, "")
    assert fetch(port, "/")[0] == 404
    assert fetch(port, method="POST")[0] == 405


def test_rude_http_clients_hold_up_no_barrier_and_lock_nobody_out(start_daemon, new_port):
    port = new_port()
    daemon = start_daemon({"metrics": {"port": port}})
    with contextlib.ExitStack() as rude:
        for data in [b"", b"GET /metr", b"\0\xff\r\n\r\n", b"GET /" + b"a" * 50_000] * 12:
            client = rude.enter_context(socket.create_connection(("127.0.0.1", port)))
            with contextlib.suppress(ConnectionError):
                client.sendall(data)
        with Wire(daemon.socket) as wire:
            wire.open().expect("OK")
    assert fetch(port)[0] == 200


def test_silent_http_clients_that_fill_the_server_are_dropped(start_daemon, new_port, cleanup):
    port = new_port()
    daemon = start_daemon({"metrics": {"port": port}})
    daemon.stop()  # So that all time out together.
    for _ in range(16):
        cleanup.enter_context(socket.create_connection(("127.0.0.1", port)))
    daemon.resume()
    assert fetch(port)[0] == 200


def test_a_port_that_is_taken_stops_no_barrier(start_daemon, new_port):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        daemon = start_daemon({"metrics": {"port": port}})
        assert f"port {port}: Address already in use" in daemon.log()
        assert daemon.status() == {"barriers": []}


def test_a_reload_moves_the_port_or_keeps_it(start_daemon, new_port):
    first, second = new_port(), new_port()
    daemon = start_daemon("")
    for port in (first, second):
        assert daemon.reload({"metrics": {"port": port}})
        assert tcp_listeners(daemon) == [f"0100007F:{port:04X}"]
        assert fetch(port)[0] == 200
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        assert not daemon.reload({"metrics": {"port": squatter.getsockname()[1]}})
    assert parse(fetch(second)[1])["config_last_reload_successful"] == 0
    assert daemon.reload("")
    wait_until(lambda: tcp_listeners(daemon) == [], "the port to close")
