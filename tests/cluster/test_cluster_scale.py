"""Jobs with more ranks than one host has seats, and with many hosts."""

import json
import re
import time

import pytest

from harness import results, wait_until
from harness.cluster import launcher_variables
from harness.incidents import wait_for_incidents
from harness.puppet import wait_all


@pytest.fixture
def ranks_on(spawn):
    """One process that holds all these ranks, each with its number for a handle."""

    def start(host, ranks, size, **options):
        place = launcher_variables(0, size, 0, len(ranks))
        puppet = spawn(env=place | {"MUSTER_SOCKET": host.socket})
        for seat, rank in enumerate(ranks):
            puppet.ok("setenv", name="RANK", value=rank)
            puppet.ok("setenv", name="LOCAL_RANK", value=seat)
            puppet.ok("open", h=seat, job="j", **options)
        return puppet

    return start


def test_a_job_of_more_than_256_ranks_meets_and_names_its_high_ranks(start_hosts, ranks_on):
    def arrive(but=()):
        seats = [(puppets[r % 3], r // 3) for r in range(300) if r not in but]
        return [(puppet, seat, puppet.ok("arrive", h=seat).token) for puppet, seat in seats]

    hosts = start_hosts(3, lost_after="10s")
    puppets = [ranks_on(host, range(index, 300, 3), 300) for index, host in enumerate(hosts)]
    passes = [puppet.ok("await", h=seat, token=token) for puppet, seat, token in arrive()]
    assert {int(each.release) for each in passes} == {max(int(each.arrival) for each in passes)}

    late = [7, 257, 297, 299]
    arrive(but=late)
    for host in hosts:
        status = host.wait_for_barrier(generation=2, arrived_count=296, missing=late)
    assert [seat["host"] for seat in status["seats"]] == [f"host{r % 3}" for r in range(300)]
    assert "7,257,297,299" in hosts[0].cli("status").stdout
    assert f"rank 299 (pid {puppets[2].pid} on host host2)" in hosts[0].cli("why").stdout
    snapshot = puppets[0].ok("snapshot")
    assert (snapshot.missing, len(snapshot.arrivals)) == (late, 300)

    puppets[2].ok("close", h=299 // 3)
    for wait in results(puppet.send("await", token=2) for puppet in puppets):
        wait.expect("LEFT", "rank 299 (pid", "ranks 7,257,297,299 missing")
    assert [puppet.call("verdict").missing for puppet in puppets] == 3 * [late]

    for puppet in puppets:
        puppet.kill()
    wait_until(lambda: not hosts[1].barriers())
    (explained,) = json.loads(hosts[1].cli("why", "--json").stdout)["barriers"]
    assert explained["verdict"]["missing"] == late


def test_a_verdict_holds_every_missing_rank_of_the_largest_job(start_hosts, ranks_on):
    hosts = start_hosts(2)
    here = range(16383, 6000, -41)
    waiter = ranks_on(hosts[0], here, 16384, timeout_ms=200)
    other = ranks_on(hosts[1], [1], 16384)
    for seat in range(1, len(here)):
        waiter.ok("arrive", h=seat)
    wait_until(lambda: hosts[0].barriers()[0]["seats"][1].get("host"))
    missing = sorted(set(range(16384)) - set(here))
    error = waiter.call("wait").expect("TIMEOUT", "ranks 0-6009,6011-6050,", "more missing").error
    *runs, rest = error.split("ranks ")[1].replace(" and ", ",").split(",")
    told = sum(int(last) - int(first) + 1 for first, last in (run.split("-") for run in runs))
    assert told + int(rest.split()[0]) == len(missing)
    assert waiter.call("verdict").missing == missing
    assert wait_until(lambda: other.call("verdict").missing) == missing


@pytest.mark.parametrize(("size", "here", "phrase"), [(16385, 1, "16384"), (300, 256, "255")])
def test_a_job_beyond_the_limits_is_refused(start_hosts, spawn, size, here, phrase):
    (host,) = start_hosts(1)
    puppet = spawn(env=launcher_variables(0, size, 0, here) | {"MUSTER_SOCKET": host.socket})
    puppet.call("open", job="j").expect("LIMIT", f"at most {phrase}")


def test_a_user_with_too_many_barriers_across_hosts_is_told(start_hosts, ranks_on):
    puppet = ranks_on(start_hosts(1)[0], [0], 2)
    for n in range(1, 256):
        puppet.ok("open", h=n, job="j", name=f"b{n}")
    puppet.call("reset").expect("LIMIT", "256 barriers that span hosts")


def test_what_a_heartbeat_reads_does_not_grow_with_the_hosts(start_hosts, job_on, store):
    def totals():
        text = store.call("INFO", "stats") + store.call("INFO", "commandstats")
        patterns = ("total_net_output_bytes:", "evalsha:calls=")
        return [int(re.search(pattern + r"(\d+)", text)[1]) for pattern in patterns]

    def bytes_a_beat(count):
        ranks = job_on(hosts[:count], count, name=f"of{count}")
        wait_all(ranks)
        waits = [rank.send("wait") for rank in ranks[1:]]
        hosts[0].wait_for_barrier(name=f"of{count}", missing=[0], generation=2)
        before = totals()
        time.sleep(1)  # Not by polling the store, which would count.
        after = totals()
        for wait in [ranks[0].send("wait"), *waits]:
            wait.expect("OK")
        for rank in ranks:
            rank.close()
        return (after[0] - before[0]) / (after[1] - before[1])

    hosts = start_hosts(24, lost_after="5s")
    assert bytes_a_beat(24) < 1.5 * bytes_a_beat(8)


def test_among_many_hosts_the_late_and_the_lost_are_named(start_hosts, job_on, store):
    """More hosts than one heartbeat reads, and nobody asks for the status."""
    hosts = start_hosts(12, lost_after="4s")
    ranks = job_on(hosts, 12)
    wait_all(ranks)
    for rank in (1, 2, 3):  # These fall silent for good, and must not hide the one that is lost.
        ranks[rank].ok("drop")
    stayers = [ranks[0], *ranks[4:]]
    wait_all(stayers)
    for rank in (1, 2, 3):
        hosts[rank].kill()
    waits = [ranks[r].send("wait") for r in (4, 6, 7, 8, 10, 11)]
    token = ranks[0].ok("arrive").token
    wait_until(lambda: ranks[0].ok("snapshot").missing == [5, 9])
    hosts[9].kill()
    store.call("FLUSHALL")
    # Its view is news once after the flush. From then on it is read only because it is missing.
    assert not waits[0].poll(1)
    ranks[5].ok("mark", label="stuck")
    for wait in [*waits, ranks[0].send("await", token=token)]:
        wait.expect("DIED", "host host9 was lost, with rank 9; ranks 5,9 missing")
    for rank in (0, 4, 6, 7, 8, 10, 11):
        (incident,) = wait_for_incidents(hosts[rank])
        assert 'last seen at "stuck"' in hosts[rank].cli("why", "--incident", str(incident)).stdout


def test_status_fetches_every_hosts_own_stamp(start_hosts, job_on):
    hosts = start_hosts(12, lost_after="5s")
    ranks = job_on(hosts, 12)
    wait_all(ranks)
    waits = [rank.send("wait") for rank in ranks[1:]]
    wait_until(lambda: ranks[0].ok("snapshot").missing == [0])
    stamps = hosts[0].barriers()[0]["arrivals"]
    ranks[0].ok("wait")
    assert stamps == [None, *(str(wait.expect("OK").arrival) for wait in waits)]


@pytest.mark.no_asan("it takes too many processes")
@pytest.mark.no_tsan("it takes too many processes")
def test_a_membership_longer_than_one_heartbeat_reads_is_learned(start_daemon, store, rank_on):
    hosts = [start_daemon({"store": {"address": str(store.socket)}}) for _ in range(67)]
    ranks = [rank_on(hosts, rank, 67) for rank in range(66)]
    wait_until(lambda: sum("host" in seat for seat in hosts[0].barriers()[0]["seats"]) == 66)
    ranks.append(rank_on(hosts, 66, 67))
    assert wait_all(ranks)[0].generation == 1

    # They are also more than a status asks at once.
    waits = [rank.send("wait") for rank in ranks[1:]]
    wait_until(lambda: ranks[0].ok("snapshot").missing == [0])
    stamps = hosts[0].barriers()[0]["arrivals"]
    ranks[0].ok("wait")
    assert stamps == [None, *(str(wait.expect("OK").arrival) for wait in waits)]


def messages_of(store):
    return int(re.search(r"publish:calls=(\d+)", store.call("INFO", "commandstats"))[1])


def messages_once_quiet(store):
    counts = [-1, messages_of(store)]
    while counts[-1] != counts[-2]:
        time.sleep(0.1)
        counts.append(messages_of(store))
    return counts[-1]


@pytest.fixture
def flood(start_hosts, ranks_on):
    """Stops a host, and there starts 64 waits for marks of another at each seat, by its label."""

    def start(labels, lost_after):
        seats = len(labels)
        near, far = start_hosts(2, lost_after=lost_after)
        waiter, marker = ranks_on(near, range(seats), seats + 1), ranks_on(far, [seats], seats + 1)
        marker.ok("mark", label="hello")
        waiter.ok("mark_wait", rank=seats, label="hello")
        near.stop()
        for n in range(64 * seats):
            query = {"h": n // 64, "rank": seats, "label": labels[n // 64], "after": n}
            waiter.call("mark_wait", limit_ms=0, **query).expect("PENDING")
        return (near, far), waiter, marker

    return start


@pytest.mark.parametrize(("is_link_held", "most_answers"), [(False, 4096), (True, 2048)])
def test_waits_for_marks_neither_clog_a_link_nor_fill_the_other_host(
    flood, store, is_link_held, most_answers
):
    labels, wakeups = 17 * "abcd", 64
    (near, far), _, marker = flood(labels, "5m")
    far.stop()
    before = messages_once_quiet(store)
    near.resume()
    wait_until(lambda: messages_of(store) - before >= 1000)
    assert messages_once_quiet(store) - before <= 1024 + wakeups

    far.resume()
    wait_until(lambda: messages_of(store) - before >= 2 * 64 * len(labels))
    messages_once_quiet(store)
    near.stop()
    before = messages_once_quiet(store)
    if is_link_held:
        far.relay.from_store.clear()
    for label in sorted(set(labels)):
        marker.ok("mark", label=label)
        after = messages_once_quiet(store)
    assert after - before <= most_answers + wakeups


def test_no_wait_for_a_mark_starves_behind_more_than_the_link_takes(flood):
    (near, _), waiter, marker = flood(67 * "a" + "z", "20s")
    near.relay.to_store.wait = lambda: time.sleep(0.3)  # For some 600 queries.
    marker.ok("mark", label="z")
    near.resume()
    last = {"h": 67, "rank": 68, "label": "z", "after": 64 * 68 - 1}
    waiter.ok("mark_wait", limit_ms=19_000, **last)  # After lost_after the other waits lapse.
