"""muster history: what the daemon keeps of real ranks, and whom the figures blame."""

import json
import random

import pytest

from harness import results, wait_all
from harness.cli import muster
from harness.incidents import START_NS, made_up, write_incident

US = 1000


def history(*arguments):
    (barrier,) = json.loads(muster("history", "--json", *arguments, status=0).stdout)["barriers"]
    return barrier


def run_all(ranks, ledger, delays=None, **options):
    for reply in results(
        puppet.send("run", ledger=ledger.path, **options, **(delays or {}).get(rank, {}))
        for rank, puppet in enumerate(ranks)
    ):
        reply.expect("OK")


def test_it_has_each_generation_as_the_ranks_saw_it(daemon, open_ranks):
    ranks = open_ranks(3, first_generation=2**32 - 2)
    seen = [wait_all(ranks, label=f"step {number}") for number in range(4)]
    found = history()
    assert (found["count"], found["lost_count"], found["is_sample"]) == (4, 0, False)
    for number, (row, replies) in enumerate(zip(found["generations"], seen, strict=True)):
        assert (row["generation"], row["label"]) == (replies[0].generation, f"step {number}")
        assert row["release"] == str(replies[0].release)
        assert row["arrivals"] == [str(reply.arrival) for reply in replies]
    assert "all 4 generations" in muster("history").stdout


def test_a_job_that_has_ended_is_still_there(daemon, open_ranks):
    for job in ("first", "second"):
        ranks = open_ranks(2, job=job)
        wait_all(ranks)
        for rank in ranks:
            rank.ok("close")
        assert daemon.barriers() == []
    assert (history()["job"], history()["state"], history()["count"]) == ("second", "ended", 1)
    assert history("first")["job"] == "first"
    assert "No barrier of job third" in muster("history", "third", status=0).stdout
    assert not daemon.state_dir.exists(), "a clean end is no incident"


def test_only_so_many_ended_barriers_are_kept(daemon, spawn):
    puppet = spawn()
    for number in range(70):
        puppet.ok("open", name=number, rank=0, ranks=1)
        puppet.ok("wait")
        puppet.ok("close")
    kept = json.loads(muster("history", "--json").stdout)["barriers"]
    assert sorted(int(barrier["name"]) for barrier in kept) == list(range(6, 70))


def test_an_overrun_is_counted_and_called_a_sample(daemon, open_ranks, new_ledger):
    ranks = open_ranks(2)
    daemon.stop()
    run_all(ranks, new_ledger(2), generations=3000)
    daemon.resume()
    found = history("--last", 5000)
    assert (found["count"], found["lost_count"], found["is_sample"]) == (3000, 3000 - 1024, True)
    assert [row["generation"] for row in found["generations"]] == list(range(1977, 3001))
    assert "a sample: 1024 of 3000 generations" in muster("history").stdout


def test_rows_read_at_full_speed_are_each_of_one_generation(daemon, open_ranks, new_ledger):
    ranks, ledger = open_ranks(2), new_ledger(2)
    for rank in ranks:
        rank.send("run", ledger=ledger.path)
    compared = 0
    while compared < 5000:
        rows = history("--last", 5000)["generations"]
        for before, after in zip(rows, rows[1:], strict=False):
            assert before["generation"] < after["generation"]
            assert min(map(int, after["arrivals"])) > int(before["release"])
        compared += len(rows)


def test_a_rank_that_dropped_out_is_absent_and_loses_no_row(daemon, open_ranks, new_ledger):
    run_all(open_ranks(3), new_ledger(3), {1: {"drop_at": 2}}, generations=4)
    rows = history()["generations"]
    assert [row["arrivals"][1] is None for row in rows] == [False, False, True, True]


def test_a_few_channels_stand_for_many(daemon, spawn):
    puppet = spawn()
    puppet.ok("open", rank=0, ranks=1, channels=132)
    for _ in range(24):
        for channel in range(132):
            puppet.send("channel", index=channel, to=1)
            last = puppet.send("wait", h=1)
        last.expect("OK")
    found = history("--last", 100)
    assert (found["count"], found["is_sample"]) == (24 * 132, True)
    assert found["compared_count"] == 2048


def test_a_real_slow_rank_is_named(daemon, open_ranks, new_ledger):
    slow = {"delay_us": 20_000, "delay_every": 4}
    run_all(open_ranks(3), new_ledger(3), {1: slow}, generations=300)
    assert 1 in history()["stragglers"]


@pytest.mark.parametrize("offset_ns", [10**9, -(10**9)])
def test_a_real_skewed_clock_is_not_blamed(daemon, open_ranks, new_ledger, offset_ns):
    ranks = open_ranks(3)
    ranks[2].ok("clock", offset_ns=offset_ns)
    run_all(ranks, new_ledger(3), generations=100)
    figures = history()["ranks"]
    assert (figures[2]["clock_is_off"], figures[2]["cost_ns"]) == (True, None)
    assert figures[0]["cost_ns"] is not None and not figures[2]["is_straggler"]


def test_marks_name_the_rank_that_always_comes_later(daemon, open_ranks):
    early, late = open_ranks(2)
    for step in range(30):  # Steps of 10 s, by their clocks.
        for puppet, late_s in ((early, 0), (late, 4)):
            puppet.ok("clock", offset_ns=(10 * step + late_s) * 10**9)
            puppet.ok("mark", label="loaded")
        for _ in range(step % 3):
            early.ok("mark", label="only here")
    found = json.loads(muster("history", "--json").stdout)
    marks = found["barriers"][0]["marks"]
    assert (marks["count"], marks["compared_count"], marks["stragglers"]) == (90, 30, [1])
    assert (marks["ranks"][1]["last_count"], marks["unequal_counts"]) == (30, None)
    (job,) = found["jobs"]
    assert (job["basis"], [each["ranks"] for each in job["stragglers"]]) == ("marks", [[1]])


def test_extra_marks_are_named_and_blame_no_other_rank(daemon, open_ranks):
    ranks = open_ranks(3)
    for _ in range(3):
        ranks[1].ok("mark", label="step")
    for step in range(1, 31):
        for rank, puppet in enumerate(ranks):
            puppet.ok("clock", offset_ns=(100 * step + 20 * (rank == 1)) * 10**9)
            puppet.ok("mark", label="step")
    assert history()["marks"]["stragglers"] in ([], [1])
    assert "unequal: rank 1 has made 33, and others 30" in muster("history").stdout


def test_lost_marks_are_counted_and_never_paired_wrongly(daemon, open_ranks):
    ranks = open_ranks(2)
    daemon.stop()
    for name, labels in (("even", "ab"), ("odd", "abc")):
        puppet = ranks[name == "odd"]
        results(puppet.send("mark", label=labels[n % len(labels)]) for n in range(600))
    daemon.resume()
    marks = history()["marks"]
    assert (marks["count"], marks["lost_count"], marks["is_sample"]) == (1200, 176, True)
    assert marks["compared_count"] == 0


def steps(ranks, count, late, seed=1):
    """Steps of 1 ms with jitter, and now and then a pause of the machine that hits any rank."""
    rng, now, rows = random.Random(seed), START_NS, []
    for step in range(count):
        row = [now + 1000 * US + rng.randrange(40 * US) + late(step, rank) for rank in range(ranks)]
        if rng.random() < 0.03:
            row[rng.randrange(ranks)] += int(rng.expovariate(1 / 3000) * US)
        rows.append(row)
        now = max(row)
    return rows


@pytest.fixture
def judge(folder):
    return lambda rows, **more: history("--incident", write_incident(folder, made_up(rows, **more)))


@pytest.mark.parametrize("ranks", [2, 3, 8, 64])
def test_a_delay_in_one_step_of_ten_is_named_and_equal_ranks_are_not(judge, ranks):
    for seed in range(3):
        slow = steps(ranks, 300, lambda step, rank: 1000 * US * (rank == 1 > step % 10), seed)
        assert judge(slow)["stragglers"] == [1]
        assert judge(steps(ranks, 300, lambda step, rank: 0, seed))["stragglers"] == []


def test_ranks_that_take_turns_in_long_spells_are_equal(judge):
    """So do two ranks that Linux keeps on one core."""
    rows = steps(2, 400, lambda step, rank: 200 * US * (rank == step // 20 % 2))
    assert judge(rows)["stragglers"] == []
    assert judge(steps(2, 400, lambda step, rank: 200 * US * rank))["stragglers"] == [1]


def test_two_slow_ranks_do_not_hide_each_other(judge):
    rows = steps(8, 300, lambda step, rank: 500 * US * (rank in (2, 5) and step % 5 == 0))
    assert judge(rows)["stragglers"] == [2, 5]


def test_the_figures_are_exact(judge):
    rows = [[START_NS + n * 10**6 + t * US for t in (0, 10, 10 + n)] for n in range(1, 101)]
    keys = ("lateness_p50_ns", "lateness_p99_ns", "last_count", "cost_ns")
    assert [[rank[key] for key in keys] for rank in judge(rows)["ranks"]] == [
        [0, 0, 0, 0],
        [10 * US, 10 * US, 0, 0],
        [60 * US, 109 * US, 100, 5050 * US],
    ]


def test_lateness_inside_a_clock_s_error_is_none(judge):
    rows = [[START_NS + n * 10**6 + t * US for t in (0, 0, 300)] for n in range(100)]
    assert judge(rows)["stragglers"] == [2]
    for unsure in ({2: 300 * US}, {0: 150 * US, 1: 150 * US, 2: 150 * US}):
        found = judge(rows, errors=unsure)
        assert (found["stragglers"], found["ranks"][2]["cost_ns"]) == ([], 0)


@pytest.mark.parametrize("skew_us", [5000, -5000])
def test_a_small_skew_shows_in_the_order_of_generations(judge, skew_us):
    rows = [[a, b, c + skew_us * US, d] for a, b, c, d in steps(4, 200, lambda step, rank: 0)]
    found = judge(rows)
    assert [rank["clock_is_off"] for rank in found["ranks"]] == [False, False, True, False]
    assert found["stragglers"] == []
