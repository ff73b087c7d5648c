"""status, top, history, trace and report of watched jobs, and of jobs that only mark."""

import html
import json
import random

import pytest

from harness import wait_until
from harness.cli import muster
from harness.incidents import START_NS, write_message
from harness.metrics import metrics, wait_for_metric
from harness.watching import watch

MS = 10**6
SOON = pytest.mark.daemon_config({"warn_after": "200ms"})
LATE = 'barriers{state="late"}'
NASTY = "<script>\x1b[2J\udcff"


def shown(command, *arguments):
    return json.loads(muster(command, "--json", *arguments, status=0).stdout)


def by_name(command, *arguments):
    return {barrier["name"]: barrier for barrier in shown(command, *arguments)["barriers"]}


def report(*arguments):
    return muster("report", "-o", "-", *arguments, status=0).stdout


@pytest.fixture
def ranks(daemon, spawn):
    """Four ranks, of which 1 and 3 also form the group "odd", as their group 1."""
    puppets = [watch(spawn(env={"MUSTER_JOB": "train"}), rank, 4) for rank in range(4)]
    for puppet in puppets[1::2]:
        puppet.ok("group_open", g=1, name="odd", members="1,3")
    return puppets


def test_every_view_has_the_job_s_numbers_and_a_summary_outlives_the_daemon(daemon, ranks):
    # By their clocks, rank 3 loses 50 s before "odd", and so rank 1 is as late at "world".
    for step in range(20):
        for rank, puppet in enumerate(ranks):
            if rank % 2:
                puppet.ok("clock", offset_ns=(70 * step + 50 * (rank == 3)) * 10**9)
                puppet.ok("enter", g=1, label=NASTY, count=8, leave=1)
            puppet.ok("clock", offset_ns=(70 * step + 10 + 50 * (rank % 2)) * 10**9)
            puppet.ok("enter", leave=1)
    odd = by_name("status")["odd"]
    assert (odd["state"], odd["generation"], odd["missing"]) == ("idle", 20, [])
    assert [(seat["rank"], seat["pid"]) for seat in odd["seats"]] == [
        (rank, ranks[rank].pid) for rank in (1, 3)
    ]
    assert "3 slow" in (top := muster("top").stdout) and "1 slow" not in top
    for puppet in ranks:
        puppet.send("exit")
    wait_until(lambda: list(daemon.state_dir.glob("incidents/*/*.summary.incident")))
    daemon.kill()

    for only in ([], ["--name", "world"]):
        (straggler,) = shown("history", *only)["jobs"][0]["stragglers"]
        assert (straggler["ranks"], straggler["barrier"]) == ([3], "odd")
    found = by_name("history")
    assert (found["odd"]["stragglers"], found["world"]["stragglers"]) == ([3], [])
    assert [rank["rank"] for rank in found["odd"]["ranks"]] == [1, 3]
    assert found["odd"]["generations"][-1]["last"] == 3
    text, page = muster("history", status=0).stdout, report()
    assert "Straggler: rank 3 is about 5" in text and "\x1b" not in text
    assert "Straggler: rank 3 is about 5" in page and "<script>" not in page
    assert "rank 3, collective 20 &#60;script&#62;" in page
    events = json.loads(muster("trace", "-o", "-", "--name", "odd").stdout)["traceEvents"]
    assert [e["args"]["name"] for e in events if e["name"] == "thread_name"] == ["rank 1", "rank 3"]
    assert sum(event.get("cat") == "wait" for event in events) == 40


def test_a_rank_is_missing_only_after_a_while(daemon, ranks):
    ranks[1].ok("enter", g=1)

    def waiting():
        odd = by_name("status")["odd"]
        assert odd["waited_ms"] >= 1000 or (odd["state"], odd["missing"]) == ("idle", [])
        return odd["missing"] and odd

    odd = wait_until(waiting)
    assert (odd["state"], odd["generation"], odd["missing"]) == ("waiting", 1, [3])
    assert "rank 3 for" in muster("top").stdout
    assert "rank 3: running, but has not arrived" in report()
    ranks[3].ok("enter", g=1, leave=1)
    ranks[1].ok("leave", g=1, number=1)
    assert by_name("status")["odd"]["state"] == "idle"


def made_up_job(folder, hosts, late_ns, step_ns):
    """The files of hosts with two ranks each, whose clocks are a minute apart."""
    rng, words = random.Random(1), []
    for host in range(hosts):
        offset_ns = host * 60 * 10**9
        logs = []
        for rank in (2 * host, 2 * host + 1):
            start_ns = START_NS + offset_ns + late_ns(rank)
            times = [start_ns + step * step_ns + rng.randrange(50_000) for step in range(50)]
            counters = dict.fromkeys(("entered", "started", "finished"), 50)
            group = {"id": 1, "name": "world", "size": 2 * hosts, "times_ns": times, **counters}
            group |= {"sites": [0] * 50, "counts": [0] * 50}
            logs.append({"rank": rank, "seat": {"state": 3}, "groups": [group]})
        part = {"job": "train", "host": f"node{host}", "size": 2 * hosts, "ranks": logs}
        part |= {"opened_ns": START_NS + offset_ns, "clock_offset_ns": offset_ns}
        part |= dict.fromkeys(("ended_ns", "described_ns"), times[-1] + step_ns)
        words += ["--incident", write_message(folder / str(host), {"watched_job": part})]
    return words


def test_a_slow_host_is_named_with_its_ranks(folder):
    files = made_up_job(folder, 2, lambda rank: 100 * MS * (rank >= 2), 300 * MS)
    (job,) = shown("history", *files)["jobs"]
    (slow,) = job["stragglers"]
    assert (slow["host"], slow["ranks"], slow["is_whole_host"]) == ("node1", [2, 3], True)
    assert 98 * MS < slow["late_ns"] <= 100 * MS and slow["share"] == pytest.approx(0.33, abs=0.01)
    assert job["text"].startswith("Straggler: host node1 (ranks 2,3) is about")
    alone = muster("history", *files[:2], status=0).stdout
    assert "Nothing is known of ranks 2,3" in alone and "No rank stands out" in alone


def test_ranks_that_are_one_percent_apart_are_healthy(folder):
    files = made_up_job(folder, 2, lambda rank: 200_000 * (rank == 2), 20 * MS)
    (job,) = shown("history", *files)["jobs"]
    assert (job["is_judged"], job["stragglers"]) == (True, [])


def test_a_job_that_only_marks_shows_its_progress(daemon, open_ranks):
    puppets = open_ranks(3, name="marks")
    for puppet in puppets * 5 + puppets[:1]:
        puppet.ok("mark", label="step")
    marks = by_name("status")["marks"]
    assert (marks["state"], marks["generation"], marks["missing"]) == ("idle", 5, [])
    assert (marks["arrived_count"], metrics(daemon)["generations_total"]) == (3, 5)
    assert by_name("top")["marks"]["rate_per_s"] > 0
    page = report()
    assert "Timeline" in page and "rank 2, mark 5 step" in page and "missing</span>" not in page


@SOON
def test_a_job_that_stops_marking_turns_late(daemon, open_ranks):
    puppets, others = open_ranks(3, name="marks"), open_ranks(1, name="not waited at yet")
    for puppet in others + puppets + puppets[::2]:
        puppet.ok("mark", label="step")
    wait_for_metric(daemon, LATE, 1)
    assert metrics(daemon)["longest_wait_seconds"] >= 0.2
    found = by_name("status")
    assert (found["marks"]["state"], found["marks"]["missing"]) == ("late", [1])
    assert found["not waited at yet"]["state"] == "idle"
    assert 'last seen at "step"' in muster("why", status=1).stdout

    def has_recovered():
        for puppet in puppets:
            puppet.ok("mark", label="step")
        return by_name("status")["marks"]["state"] == "idle"

    wait_until(has_recovered)


@SOON
def test_the_report_of_a_killed_job_has_its_diagnosis(daemon, ranks):
    ranks[1].ok("enter", g=1)
    wait_for_metric(daemon, LATE, 1)
    for puppet in ranks:
        puppet.kill()
    wait_until(lambda: by_name("history")["odd"]["state"] == "broken")
    assert "at collective 1: rank 3 missing" in muster("history").stdout
    assert muster("why", status=1).stdout.splitlines()[0] in html.unescape(report())
