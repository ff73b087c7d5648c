"""history, trace, report and why of a barrier that spans hosts, with real daemons and store."""

import json
import os
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import results, wait_all, wait_until
from harness.cli import muster
from harness.incidents import START_NS, made_up, wait_for_incidents, write_incident
from harness.inspection import ALICE, barriers, needs_root
from harness.site import FAKETIME, clocks_can_be_set
from harness.wire import Wire, encode

US, MS, SECOND = 10**3, 10**6, 10**9
HOSTILE = '<b>"\x1b[31m'


@pytest.fixture
def job_on(job_on):
    """Also waits until every host has heard of every rank."""

    def start(hosts, count, **options):
        ranks = job_on(hosts, count, **options)
        for host in hosts:
            wait_until(lambda h=host: all(seat.host for seat in barriers(h)[-1].seats))
        return ranks

    return start


def show(host, *words):
    return muster(*words, "--socket", host.socket, env=os.environ | {"MUSTER_STATE_DIR": ""})


def only(done):
    assert done.returncode in (0, 1), done
    (barrier,) = json.loads(done.stdout)["barriers"]
    return barrier


def history(host):
    return only(show(host, "history", "--json", "--last", 5000))


def stamps(replies):
    return [str(reply.arrival) for reply in replies]


def test_every_host_shows_the_whole_job(start_hosts, job_on):
    hosts = start_hosts(3)
    ranks = job_on(hosts, 5)
    names = [f"host{rank % 3}" for rank in range(5)]
    marks = [rank.ok("mark", label=HOSTILE, file=f"{n}.c", line=1) for n, rank in enumerate(ranks)]
    seen = [wait_all(ranks, label=f"step {number}") for number in range(3)]
    for host in hosts:
        found = history(host)
        assert (found["count"], found["is_sample"], found["silent_hosts"]) == (3, False, [])
        assert [rank["host"] for rank in found["ranks"]] == names
        assert found["marks"]["compared_count"] == 1
        for number, (row, replies) in enumerate(zip(found["generations"], seen, strict=True)):
            assert (row["label"], row["release"]) == (f"step {number}", str(replies[0].release))
            assert row["arrivals"] == stamps(replies)
            assert all(error > 0 for error in row["clock_error_ns"])
    assert re.search(r"^host1 +4 .* within ", show(hosts[2], "history").stdout, re.M)
    assert re.search(r"^host1 +4 +running", show(hosts[2], "status", "--ranks").stdout, re.M)
    assert only(show(hosts[2], "top", "--json"))["compared_count"] == 3

    events = json.loads(show(hosts[1], "trace", "-o", "-").stdout)["traceEvents"]
    tracks = {e["args"]["name"]: e["tid"] for e in events if e["name"] == "thread_name"}
    assert list(tracks) == [f"rank {rank} on {name}" for rank, name in enumerate(names)]
    for rank, track in enumerate(tracks.values()):
        own = [e for e in events if e["tid"] == track and "cat" in e]
        assert [e["cat"] for e in own] == ["wait"] * 3 + ["mark"]
        assert own[3]["args"]["stamp"] == str(marks[rank].stamp)
        assert own[3]["args"]["site"] == f"{rank}.c:1"
        assert all(e["args"]["clock_error_ns"] > 0 for e in own)


def test_names_from_other_hosts_stay_text(start_hosts, job_on):
    hosts = [*start_hosts(1), *start_hosts(1, host_name="<b>'far'")]
    ranks = job_on(hosts, 2)
    wait_all(ranks)
    ranks[1].ok("mark", label=HOSTILE)
    results([ranks[0].send("wait"), ranks[1].send("wait", label=HOSTILE)])
    page, text = show(hosts[0], "report", "-o", "-").stdout, show(hosts[0], "history").stdout
    assert "<td>&#60;b&#62;&#39;far&#39;</td>" in page and "<b>" not in page
    assert "[31m" in page and "[31m" in text and "\x1b" not in page + text


def test_a_job_that_has_ended_is_still_there_after_the_store_restarts(start_hosts, job_on, store):
    hosts = start_hosts(2)
    for _ in range(2):  # The earlier run's parts must not get in.
        ranks = job_on(hosts, 3)
        replies = wait_all(ranks)
        for rank in ranks:
            rank.ok("close")
    time.sleep(0.2)  # So that no proxy is left to keep up the link.
    store.restart()
    wait_until(lambda: ":2" in store.call("PUBSUB", "NUMSUB", "muster:3:all"))
    for host in hosts:
        found = history(host)
        assert (found["state"], found["silent_hosts"]) == ("ended", [])
        assert [row["arrivals"] for row in found["generations"]] == [stamps(replies)]
    wait_until(lambda: "pieces" not in (keys := store.call("KEYS", "*")) and "room" not in keys)


def test_long_histories_line_up_while_the_job_runs(start_hosts, job_on, new_ledger):
    hosts = start_hosts(2)
    ranks, ledger = job_on(hosts, 4), new_ledger(4)
    runs = [rank.send("run", ledger=ledger.path, generations=2200) for rank in ranks]
    rows = []
    while not all(run.poll() for run in runs) or not rows or rows[-1]["generation"] < 2200:
        found = history(hosts[0])
        rows = found["generations"]
        assert found["silent_hosts"] == []
        for before, after in zip(rows, rows[1:], strict=False):
            assert min(map(int, after["arrivals"])) > int(before["release"])
            assert max(after["arrivals"]) == after["release"]
    assert all(run.expect("OK") for run in runs)
    assert len(rows) == 2048 or found["is_sample"]


def test_the_others_history_goes_on_when_a_host_has_dropped_out(start_hosts, job_on):
    hosts = start_hosts(2)
    stayer, goer = job_on(hosts, 2)
    wait_all([stayer, goer])
    results([stayer.send("wait"), goer.send("drop")])
    stayer.ok("wait")
    for host in hosts:
        rows = history(host)["generations"]
        assert [row["generation"] for row in rows if row["arrivals"][0]][-1] == 3
        assert rows[0]["arrivals"][1] and not rows[-1]["arrivals"][1]


def test_clocks_that_are_off_are_corrected(start_daemon, job_on, store):
    if not clocks_can_be_set():
        pytest.skip("needs a libfaketime that the daemon can load")
    offsets_s, hosts = (2, -30, 0), []
    for index, offset in enumerate(offsets_s):
        fake = {"LD_PRELOAD": str(FAKETIME), "FAKETIME": f"{offset:+}"}
        keys = {"address": str(store.socket), "host_name": f"host{index}"}
        env = os.environ | fake | {"FAKETIME_DONT_FAKE_MONOTONIC": "1"}
        hosts.append(start_daemon({"store": keys}, env=env))
    ranks = job_on(hosts, 3)
    for rank, offset in zip(ranks, offsets_s, strict=True):
        rank.ok("clock", offset_ns=offset * SECOND)

    spans = []  # The least and the most by which rank 1 came after the first.
    for _ in range(20):
        start = time.monotonic_ns()
        tokens = [rank.ok("arrive").token for rank in ranks[::2]]
        others_done = time.monotonic_ns()
        time.sleep(0.03)
        least = time.monotonic_ns() - others_done
        ranks[1].ok("wait")
        spans.append((least, time.monotonic_ns() - start))
        for rank, token in zip(ranks[::2], tokens, strict=True):
            rank.ok("await", token=token)
    for host in hosts:
        found = history(host)
        assert not any(rank["clock_is_off"] for rank in found["ranks"])
        for row, (least, most) in zip(found["generations"], spans, strict=True):
            assert least - 4 * max(row["clock_error_ns"]) <= row["lateness_ns"][1] <= most
            assert row["last"] in (1, None)
        assert found["stragglers"] == [1]
    assert "Straggler: rank 1 on host1 is" in show(hosts[0], "history").stdout

    start = time.time_ns()
    ranks[1].ok("arrive")
    hosts[2].wait_for_barrier(generation=21, state="waiting")
    why = only(show(hosts[2], "why", "--json"))
    assert start <= int(why["since_ns"]) + why["since_error_ns"] < time.time_ns() + SECOND


def test_a_lopsided_link_makes_nobody_late(start_hosts, job_on):
    class Slow(threading.Event):
        def wait(self, timeout=None):
            time.sleep(0.02)
            return True

    hosts = start_hosts(2)
    hosts[1].relay.to_store = Slow()  # So its clock is measured to be 10 ms behind.
    near, far = job_on(hosts, 2)
    for _ in range(5):
        token = far.ok("arrive").token
        near.ok("wait")
        far.ok("await", token=token)
    rows = history(hosts[0])["generations"]
    assert [row["lateness_ns"][1] for row in rows] == [0] * 5
    assert min(row["clock_error_ns"][1] for row in rows) >= 10 * MS


def test_a_silent_host_is_named_and_its_junk_is_passed_over(start_hosts, job_on, store):
    hosts = start_hosts(3, lost_after="60s")
    ranks = job_on(hosts, 4)
    ranks[2].ok("merge", stamp=time.time_ns() + 50 * SECOND)
    replies = wait_all(ranks)
    hosts[2].stop()
    unaddressed = [
        "?" + encode("HostRequest", {body: {}}).decode() for body in ("state", "part", "mark")
    ] + ["!" + encode("HostAnswer", {body: {}}).decode() for body in ("state", "part", "mark")]
    for junk in ("?", "!", "? 1 2", "!" + "9" * 500, *unaddressed):
        store.call("PUBLISH", "muster:3:all", junk)
    commands = [("history", "--json"), ("history",), ("trace", "-o", "-"), ("report", "-o", "-")]
    with ThreadPoolExecutor() as pool:
        running = [pool.submit(show, hosts[0], *words) for words in commands]
        queue = wait_until(lambda: re.search(r"(muster:\S+):allowance", store.call("KEYS", "*")))
        lies = [{"size": 4, "data": "junk"}, {"size": 2, "data": "long"}, {"offset": 9}]
        pieces = [encode("HostAnswer", {"part": lie}).decode() for lie in lies]
        store.call("RPUSH", f"{queue[1]}:answers", *pieces, "no message")
        as_json, text, trace, page = (each.result() for each in running)

    found = only(as_json)
    assert found["silent_hosts"] == [{"host": "host2", "ranks": [2]}]
    (row,) = found["generations"]
    assert row["arrivals"] == [*stamps(replies[:2]), None, *stamps(replies[3:])]
    assert row["release"] == str(replies[2].arrival)
    assert found["ranks"][2]["cost_ns"] is None
    for output in (text.stdout, trace.stderr, page.stdout):
        assert "Nothing came from host host2" in output
    assert "rank 2 on host2 (no answer)" in trace.stdout
    hosts[2].resume()
    assert history(hosts[0])["silent_hosts"] == []


def test_status_asks_every_host_and_reads_the_store_for_silent_ones(start_hosts, job_on):
    def fetched():
        (barrier,) = barriers(hosts[0])
        return not barrier.is_being_fetched and [each.stamp for each in barrier.current.arrivals]

    hosts = start_hosts(7, lost_after="5m")  # Heartbeats are 2 s apart, and each reads few hosts.
    ranks = job_on(hosts, 7)
    arrivals = [int(reply.arrival) for reply in wait_all(ranks)]
    time.sleep(0.3)  # For this long, what the last status fetched counts as fresh.
    assert wait_until(fetched) == arrivals

    arrivals = [int(reply.arrival) for reply in wait_all(ranks)]
    time.sleep(2.5)  # Every host's next heartbeat has stored its arrival.
    for host in hosts[1:]:
        host.stop()
    assert wait_until(fetched) == arrivals


def test_junk_in_the_store_costs_no_piece_beside_it(start_hosts, store):
    (host,) = start_hosts(1)
    with Wire(host.socket) as wire:

        def pieces():
            return wire.call(collect={}).expect("OK").pieces.pieces

        wire.call(canvass={"uid": os.getuid(), "party": 7}).expect("OK")
        queue = wait_until(
            lambda: pieces() or re.search(r"(\S+):allowance", store.call("KEYS", "*"))
        )
        good = encode("HostAnswer", {"part": {"size": 4, "data": "good"}}).decode()
        store.call("RPUSH", f"{queue[1]}:answers", "no message", good, "x" * 100_000)
        assert [piece.data for piece in wait_until(pieces)] == ["good"]


def test_a_store_that_refuses_questions_is_named_and_the_barrier_keeps_its_link(
    start_hosts, job_on, store
):
    hosts = start_hosts(2)
    ranks = job_on(hosts, 2)
    wait_all(ranks)
    store.call("ACL", "SETUSER", "default", "-eval")
    assert re.search("from host host1.*the store fails: NOPERM", show(hosts[0], "history").stdout)
    wait_all(ranks)
    assert "fails" not in hosts[0].log()


@needs_root
def test_another_user_gets_no_part(start_hosts, job_on):
    hosts = start_hosts(2)
    wait_all(job_on(hosts, 2))
    asked = {"party": barriers(hosts[0])[0].part.party, "generations": 9}

    def pieces(wire):
        return wire.call(collect={}).expect("OK").pieces.pieces

    with Wire(hosts[0].socket, ALICE) as alice, Wire(hosts[0].socket) as owner:
        alice.call(canvass=asked | {"uid": 0}).expect("DENIED")
        alice.call(collect={}).expect("INVALID", "no Canvass")
        alice.call(canvass=asked | {"uid": ALICE}).expect("OK")
        assert not pieces(alice)
        # Questions are answered in their order, so hers has been dealt with by then.
        for _ in range(2):
            owner.call(canvass=asked).expect("OK")
            wait_until(lambda: pieces(owner))
            assert not pieces(alice)


def test_why_has_the_places_of_far_ranks_and_when_they_began_to_wait(start_daemon, job_on, store):
    hosts = [
        start_daemon(
            {"warn_after": "200ms", "store": {"address": str(store.socket), "host_name": n}}
        )
        for n in ("host0", "host1")
    ]
    early, late = job_on(hosts, 2)
    late.ok("mark", label="loaded")
    start = time.time_ns()
    early.send("wait", label="step")
    hosts[0].wait_for_barrier(state="late")
    hosts[1].wait_for_barrier(missing=[1], arrived_count=1)
    for host in hosts:
        text = show(host, "why")
        assert text.returncode == 1 and "is stuck" in text.stdout
        assert 'rank 0 arrived at "step"' in text.stdout
        assert 'host1): running, but has not arrived; last seen at "loaded"' in text.stdout
        assert ("give or take" in text.stdout) == (host is hosts[1])
    asked = time.time_ns()
    why = only(show(hosts[1], "why", "--json"))
    since, error = int(why["since_ns"]), why["since_error_ns"]
    assert start - error <= since <= asked - 200 * MS + error
    assert [(m["rank"], m["host"]) for m in why["missing"]] == [(1, "host1")]


def test_why_finds_a_cycle_through_two_hosts(start_hosts, job_on):
    hosts = start_hosts(2, lost_after="5s")
    ranks = job_on(hosts, 2, name="A")
    for rank in ranks:
        rank.ok("open", job="j", name="B", h=1)
    for handle, rank in enumerate(ranks):
        rank.send("wait", h=handle)
    for host in hosts:
        cycle = "j/A -> rank 1 -> j/B -> rank 0 -> j/A"
        wait_until(lambda h=host, c=cycle: c in show(h, "why").stdout)


def test_the_hosts_incident_files_together_hold_the_whole_job(start_hosts, job_on, folder):
    hosts = start_hosts(2)
    ranks = job_on(hosts, 3)
    replies = wait_all(ranks)
    ranks[1].ok("abort", reason="bad loss")
    files = [wait_for_incidents(host)[0] for host in hosts]
    for rank in ranks:
        rank.kill()
    whole = [stamps(replies)]

    def rows(*words):
        found = only(muster("history", "--json", *words))
        return [row["arrivals"] for row in found["generations"]], found["silent_hosts"]

    hosts[0].restart()
    assert rows("--socket", hosts[0].socket, "--state-dir", hosts[0].state_dir) == (whole, [])
    for host in hosts:
        host.kill()
    assert rows("--incident", files[1], "--incident", files[0]) == (whole, [])
    assert rows("--incident", files[1])[1] == [{"host": "host0", "ranks": [0, 2]}]
    assert "another --incident" in muster("history", "--incident", files[1]).stdout
    shutil.copy(files[1], files[0].parent)  # As where the hosts share a home folder.
    assert rows("--state-dir", hosts[0].state_dir) == (whole, [])


def made_up_hosts(folder, late_ns, errors_us, **far):
    """The files of three hosts. The last one's rank seems late, with these bounds by row."""
    times = [[START_NS + row * 10**7 + late_ns * (r == 2) for r in range(3)] for row in range(40)]
    words = []
    for rank in range(3):
        barrier = made_up(times, spans_hosts=1, incarnation=rank + 1)
        for index, seat in enumerate(barrier["seats"]):
            seat["host"] = f"host{index}"
        kept = barrier.pop("history")
        track = kept["tracks"][rank] | {"clock_errors_us": errors_us if rank == 2 else [0] * 40}
        kept |= {"tracks": [track], "releases": [max(row) for row in times]}
        part = {"party": 7, "host": f"host{rank}", "ranks": [rank], "seats": [{}], "arrivals": [{}]}
        barrier["part"] = part | {"history": kept} | (far if rank == 2 else {})
        words += ["--incident", write_incident(folder, barrier).rename(folder / str(rank))]
    return only(muster("history", "--json", *words))


@pytest.mark.parametrize(
    ("errors_us", "named", "last_count"),
    [([900] * 40, False, 0), ([100] * 40, True, 40), ([5000] * 10 + [100] * 30, True, 30)],
)
def test_nobody_is_late_within_the_bound_of_that_generation(folder, errors_us, named, last_count):
    rank = made_up_hosts(folder, 800 * US, errors_us)["ranks"][2]
    assert (rank["is_straggler"], rank["last_count"]) == (named, last_count)
    assert rank["cost_ns"] == last_count * 700 * US


@pytest.mark.parametrize(
    "flaw",
    [
        {"host": "surplus"},
        {"ranks": [3]},
        {"ranks": [2, 2], "seats": [{}] * 2, "arrivals": [{}] * 2, "history": None},
        {"seats": []},
        {"stall": {"waiting": [3]}},
        {"history": {"generations": [1], "channels": [0], "releases": [1], "tracks": [{}]}},
    ],
    ids=str,
)
def test_a_part_that_is_unsound_counts_as_missing(folder, flaw):
    done = made_up_hosts(folder, 0, [0] * 40, **flaw)
    assert done["silent_hosts"] == [{"host": "host2", "ranks": [2]}]
    assert done["compared_count"] == 40


def test_the_proxy_is_no_rank_in_the_metrics(start_hosts, job_on):
    hosts = start_hosts(2)
    wait_all(job_on(hosts, 3))
    for host, ranks, spreads in zip(hosts, (2, 1), (1, 0), strict=True):
        barriers(host)  # Makes it look.
        text = show(host, "metrics").stdout
        assert f"muster_ranks {ranks}\n" in text and "muster_generations_total 1\n" in text
        assert f"muster_arrival_spread_seconds_count {spreads}\n" in text
