"""muster trace, report and top."""

import fcntl
import json
import os
import pty
import select
import signal
import struct
import subprocess
import termios
import unicodedata
from html.parser import HTMLParser

import pytest

from harness import DEADLINE_S, MUSTER, wait_all
from harness.cli import muster
from harness.incidents import START_NS, made_up, wait_for_incidents, write_incident

NASTY = '</title><script>alert("x")</script>\x1b[2J&\udcff'


@pytest.fixture
def wreck(daemon, open_ranks):
    """A job that broke at its fourth generation, and whose daemon has gone too."""
    ranks = open_ranks(3, job=NASTY, name=NASTY)
    ranks[1].ok("mark", label=NASTY)
    for _ in range(3):
        wait_all(ranks, label=NASTY)
    ranks[2].kill()
    ranks[0].call("wait", label="last").expect("DIED")
    wait_for_incidents(daemon)
    daemon.kill()


def trace(*arguments):
    return json.loads(muster("trace", "-o", "-", *arguments, status=0).stdout)["traceEvents"]


def test_a_trace_has_a_track_for_each_rank(wreck):
    events = trace()
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert list(names.values()) == ["rank 0", "rank 1", "rank 2"]
    kinds = [[e["cat"] for e in events if e["tid"] == tid and e["ph"] != "M"] for tid in names]
    assert [each[:3] for each in kinds] == [["wait"] * 3] * 3
    assert [each[3:] for each in kinds] == [["unfinished"], ["mark", "missing"], ["missing"]]
    (verdict,) = [event for event in events if event.get("cat") == "verdict"]
    assert "died" in verdict["name"]


def test_a_wait_in_a_trace_lasts_until_the_last_arrival(folder):
    rows = [[START_NS + ns for ns in row] for row in ([0, 1500], [9000, 8001])]
    events = trace("--incident", write_incident(folder, made_up(rows)))
    spans = [(event["ts"], event["dur"]) for event in events if event.get("cat") == "wait"]
    assert spans == [(0, 1.5), (9, 0), (1.5, 0), (8.001, 0.999)]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_a_report_stands_alone_and_keeps_text_as_text(wreck, folder):
    assert "Wrote muster-report.html" in muster("report", status=0, cwd=folder).stdout
    page = Page((folder / "muster-report.html").read_text())
    assert not [tag for tag, attrs in page.tags if tag == "script" or {"src", "href"} & set(attrs)]
    assert '</title><script>alert("x")</script>\\x1b[2J&\\xff' in page.text
    assert "\x1b" not in page.text and "): dead" in page.text


def test_the_heat_map_is_darkest_where_a_rank_was_late(folder):
    rows = [[START_NS + n * 10**6, START_NS + n * 10**6 + 200_000 * (n == 2)] for n in range(4)]
    path = write_incident(folder, made_up(rows))
    page = Page(muster("report", "-o", "-", "--incident", path, status=0).stdout)
    shades = [attrs["class"] for tag, attrs in page.tags if tag == "rect"]
    assert [shade for shade in shades if shade[0] == "h"] == ["h0"] * 5 + ["h4", "h0", "h0"]


@pytest.mark.parametrize("command", ["why", "history"])
def test_text_cannot_act_on_the_terminal(wreck, command):
    assert "\x1b" not in (text := muster(command).stdout) and "\\x1b[2J" in text
    assert json.loads(muster(command, "--json").stdout)["barriers"]


@pytest.mark.parametrize("command", ["trace", "report"])
def test_a_file_that_cannot_be_written_is_an_error(wreck, command):
    assert "No space left" in muster(command, "-o", "/dev/full", status=1).stderr


def test_nothing_to_show_overwrites_no_file(daemon, folder):
    (kept := folder / "kept.json").write_text("earlier")
    assert "No barrier" in muster("trace", "-o", kept, status=1).stderr
    assert kept.read_text() == "earlier"


@pytest.fixture
def busy(daemon, spawn):
    """Twelve barriers with wide names, at each of which rank 1 was last."""
    puppet = spawn()
    for number in range(12):
        first, last = 2 * number, 2 * number + 1
        for handle in (first, last):
            puppet.ok("open", h=handle, name=f"障壁障壁障壁障壁{number}", rank=handle % 2, ranks=2)
        for _ in range(2):
            token = puppet.ok("arrive", h=first).token
            puppet.ok("wait", h=last)
            puppet.ok("await", h=first, token=token)


def test_top_into_a_pipe_prints_everything_once(busy):
    assert muster("top", status=0).stdout.count("障壁障壁障壁障壁") == 24
    barrier = json.loads(muster("top", "--json").stdout)["barriers"][0]
    assert [rank["last_count"] for rank in barrier["ranks"]] == [0, 2] and barrier["rate_per_s"] > 0


def width(line):
    return sum(1 + (unicodedata.east_asian_width(each) == "W") for each in line)


def test_top_fits_any_terminal_and_leaves_it_as_it_was(busy, cleanup):
    ours, theirs = pty.openpty()
    cleanup.callback(os.close, ours)
    cleanup.callback(os.close, theirs)
    before = termios.tcgetattr(theirs)
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": "1"}
    top = subprocess.Popen(
        [MUSTER, "top", "--interval", "100ms"], stdin=theirs, stdout=theirs, env=env
    )
    cleanup.callback(lambda: (top.kill(), top.wait()))

    def read_until(is_enough):
        data = b""
        while not is_enough(data):
            assert select.select([ours], [], [], DEADLINE_S)[0], data
            data += os.read(ours, 1 << 16)
        return data

    read_until(bool)
    for lines, columns in [(50, 200), (24, 80), (10, 40), (6, 13), (3, 5), (2, 1)]:
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
        termios.tcflush(ours, termios.TCIFLUSH)
        top.send_signal(signal.SIGWINCH)
        frames = read_until(lambda data: data.count(b"\x1b[H\x1b[J") >= 4).split(b"\x1b[H\x1b[J")
        shown = frames[-2].decode().splitlines()
        assert 0 < len(shown) < lines and max(map(width, shown)) <= columns, shown
        assert lines < 10 or sum(line.startswith("BARRIER") for line in shown) == 2, shown
    os.write(ours, b"q")
    read_until(lambda data: data.endswith(b"\x1b[?1049l"))
    assert (top.wait(DEADLINE_S), termios.tcgetattr(theirs)) == (0, before)
