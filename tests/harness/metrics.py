"""The daemon's metrics, by either way."""

import http.client
import socket

from .daemon import Daemon
from .waiting import DEADLINE_S, wait_until


def parse(text: str) -> dict[str, float]:
    """Keys are series without the prefix, as in 'barriers{state="late"}'."""
    samples = (line.rpartition(" ") for line in text.splitlines() if not line.startswith("#"))
    return {series.removeprefix("muster_"): float(value) for series, _, value in samples}


def metrics(daemon: Daemon) -> dict[str, float]:
    done = daemon.cli("metrics")
    assert done.returncode == 0, done.stderr
    return parse(done.stdout)


def wait_for_metric(daemon: Daemon, series: str, value: float) -> None:
    wait_until(lambda: metrics(daemon)[series] == value, f"{series} to be {value}")


def reserve_port() -> socket.socket:
    """While this is open, Linux gives the port to nobody else, yet a server may listen on it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def fetch(port: int, path: str = "/metrics", method: str = "GET") -> tuple[int, str]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=DEADLINE_S)
    try:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()
