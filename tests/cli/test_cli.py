"""The command line itself, and `muster status` and `muster abort`."""

import json
import os
import pty
import pwd
import re
import subprocess

import pytest

from harness import DEADLINE_S, MUSTER, wait_all
from harness.cli import muster
from harness.inspection import ALICE, needs_root
from harness.wire import Wire

COMMANDS = ["run", "status", "abort", "wait", "metrics", "doctor", "demo", "bench"]


def rows(table):
    """The table's rows as dicts. Notes below it have fewer cells."""
    head, *lines = (re.split(r" {2,}", line) for line in table.splitlines())
    return [dict(zip(head, line, strict=True)) for line in lines if len(line) == len(head)]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_is_listed_and_has_help_with_an_example(command):
    assert f"\n  {command} " in muster("--help", status=0).stdout
    assert f"Example:\n  muster {command}" in muster(command, "--help", status=0).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["stats"], "no command 'stats'"),
        (["status", "--jason"], "no option --jason"),
        (["status", "-x"], "no option -x"),
        (["status", "a", "b"], "'b' is one word too many"),
        (["status", "--socket"], "--socket needs a value"),
        (["abort"], "name the job"),
        (["abort", "job", ""], "name is empty"),
        (["abort", "job", "--reason", "x" * 256], "at most 255"),
        (["abort", "job", "--user", "no such user"], "no user 'no such user'"),
        (["run", "true"], "how many ranks"),
        (["run", "-n", "2"], "give the command"),
        (["run", "-n", "0", "true"], "from 1 to 256, not '0'"),
        (["run", "-n", "257", "true"], "not '257'"),
        (["run", "-n", "2x\033[2J", "true"], r"not '2x\x1b[2J'"),
        (["demo", "now"], "too many"),
        (["bench", "--only", "host,hots"], "no suite 'hots'"),
        (["bench", "--only", ""], "no suite ''"),
        (["bench", "--ranks", "2,,4"], "not ''"),
        (["bench", "--rounds", "0"], "not '0'"),
    ],
)
def test_wrong_usage_gives_status_2_and_one_line(arguments, cause):
    done = muster(*arguments, status=2)
    assert done.stdout == ""
    assert re.fullmatch(r"muster: .*--help'\n", done.stderr)
    assert cause.lower() in done.stderr.lower()


@pytest.mark.parametrize("arguments", [["status"], ["status", "--json"], ["abort", "job"]])
def test_no_daemon_gives_status_3_and_names_the_socket(arguments):
    done = muster(*arguments, status=3)
    assert done.stdout == ""
    assert os.environ["MUSTER_SOCKET"] in done.stderr


def test_lost_output_is_a_failure(daemon):
    with open("/dev/full", "w") as full:
        assert "cannot write" in muster("status", "--json", stdout=full, status=1).stderr


def test_status_with_nothing_open(daemon, monkeypatch):
    monkeypatch.setenv("MUSTER_SOCKET", str(daemon.folder / "elsewhere"))
    assert muster("status", "--socket", daemon.socket, status=0).stdout == "No barrier is open.\n"
    assert daemon.status() == {"barriers": []}


def test_status_shows_who_is_missing(daemon, open_ranks):
    ranks = open_ranks(3, ranks=5, job="train-7", name="step")
    for rank in (0, 2):
        ranks[rank].send("wait", label="save")
    barrier = daemon.wait_for_barrier(arrived_count=2)

    expected = {"job": "train-7", "name": "step", "state": "waiting", "mode": "host"}
    expected |= {"generation": 1, "total_count": 5, "is_complete": False, "missing": [1, 3, 4]}
    expected |= {"user": pwd.getpwuid(os.geteuid()).pw_name, "verdict": None, "channels": []}
    assert {key: barrier[key] for key in expected} == expected
    assert [s and s.isdecimal() for s in barrier["arrivals"]] == [True, None, True, None, None]
    seats = barrier["seats"]
    assert [seat["pid"] for seat in seats] == [rank.pid for rank in ranks] + [None, None]
    assert [seat["label"] for seat in seats] == ["save", None, "save", None, None]
    assert [seat["state"] for seat in seats] == 3 * ["running"] + 2 * ["never_joined"]

    summary, details = muster("status", "--ranks", status=0).stdout.split(
        "\nRanks of train-7/step\n"
    )
    [row] = rows(summary)
    assert (row["STATE"], row["ARRIVED"], row["MISSING"]) == ("waiting", "2/5", "1,3,4")
    assert row["LAST STAMP"] in [
        seat["ARRIVAL"] for seat in rows(details) if seat["LABEL"] == "save"
    ]


def test_status_gives_the_stamps_that_the_ranks_got(daemon, open_ranks):
    ranks = open_ranks(2)
    wait_all(ranks)
    replies = wait_all(ranks)
    barrier = daemon.wait_for_barrier(generation=2, is_complete=True, state="idle")
    assert barrier["arrivals"] == [str(reply.arrival) for reply in replies]


def test_status_is_sorted_and_takes_a_job(daemon, open_ranks):
    for job, name in [("b", "y"), ("a", "z"), ("b", "x")]:
        open_ranks(1, job=job, name=name)
    assert [row["NAME"] for row in rows(muster("status").stdout)] == ["z", "x", "y"]
    assert [row["NAME"] for row in rows(muster("status", "b").stdout)] == ["x", "y"]
    assert muster("status", "c", status=0).stdout == "No barrier is open in job c.\n"


def test_a_name_that_no_job_can_have_is_refused_at_once(daemon):
    assert "longer than 255 bytes" in muster("status", "j" * 5000, timeout=5).stderr


def test_stock_protobuf_reads_a_status_whose_names_are_no_utf8(daemon, open_ranks):
    open_ranks(1, job=b"caf\xe9")
    with Wire(daemon.socket) as wire:
        assert os.fsencode(wire.status()[0].job) == b"caf\xe9"


def test_channels_are_summarized_unless_asked_for(daemon, open_ranks):
    open_ranks(2, channels=132)
    short = muster("status", status=0).stdout
    assert len(short.splitlines()) == 3
    assert "132 channels, 0 waiting" in short
    assert len(rows(muster("status", "--channels").stdout.split("default/default\n")[1])) == 132
    assert [c["channel"] for c in daemon.barriers()[0]["channels"]] == list(range(132))


def test_users_text_stays_text(daemon, open_ranks):
    hostile = 'a\033[2J\n"\u009b名'
    ranks = open_ranks(2, job="job", name="名前")
    ranks[0].send("wait", label=hostile)
    daemon.wait_for_barrier(arrived_count=1)
    table = muster("status", "--ranks").stdout
    muster("abort", "job", "--reason", hostile, status=0)
    table += muster("status").stdout
    assert table.count("[2J") == 2
    assert not set(table) & {"\033", "\u009b"}
    head, row = table.splitlines()[:2]
    assert row.index("waiting") + len("名前") == head.index("STATE"), "wide letters take two cells"
    raw = muster("status", "--json").stdout
    assert raw.isascii()
    assert json.loads(raw)["barriers"][0]["name"] == "名前"


@pytest.mark.parametrize(("no_color", "has_colour"), [("", True), ("1", False)])
def test_colour_only_on_a_terminal(daemon, open_ranks, monkeypatch, no_color, has_colour):
    open_ranks(1)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    assert "\033" not in muster("status").stdout
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stdout:
        subprocess.run([MUSTER, "status"], stdout=stdout, check=True, timeout=DEADLINE_S)
        assert shown.read(4).startswith(b"\033[" if has_colour else b"JOB")


def test_abort_breaks_only_what_it_names(daemon, open_ranks):
    waits = {
        (job, name): open_ranks(1, ranks=2, job=job, name=name)[0].send("wait")
        for job, name in [("a", "x"), ("a", "y"), ("b", "x")]
    }
    assert muster("abort", "a", "x", "--reason", "drained", status=0).stdout == "Aborted a/x.\n"
    waits["a", "x"].expect("ABORTED", "drained")
    [broken] = daemon.barriers(state="broken")
    assert (broken["verdict"]["code"], broken["verdict"]["reason"]) == (
        "MUSTER_E_ABORTED",
        "drained",
    )
    assert broken["verdict"]["text"] in muster("status").stdout

    muster("abort", "a", status=0)
    waits["a", "y"].expect("ABORTED")
    assert [barrier["job"] for barrier in daemon.barriers(state="broken")] == ["a", "a"]


def test_abort_of_an_unknown_job_says_so(daemon):
    assert "nobody" in muster("abort", "nobody", status=2).stderr


@needs_root
def test_only_an_administrator_may_abort_for_another_user(daemon, open_ranks):
    waiting = open_ranks(1, ranks=2, job="job")[0].send("wait")
    try:
        as_alice = muster("abort", "job", "--user", 0, user=ALICE, group=ALICE, extra_groups=[])
    except PermissionError:
        pytest.skip("other users cannot reach the build")
    assert as_alice.returncode == 4, as_alice
    muster("abort", "job", "--user", "root", "--reason", "by root", status=0)
    waiting.expect("ABORTED", "by root")
