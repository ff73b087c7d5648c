"""Ranks that give a label for a generation must give the same."""

import pytest

from harness import one_verdict, wait_all


def test_a_skipped_barrier_shows_who_said_what_and_where(open_ranks):
    ranks = open_ranks(3)
    wait_all(ranks, label="step")
    ranks[0].ok("arrive", label="eval", file="train.c", line=90)
    for rank in ranks[1:]:
        rank.ok("arrive", label="save", file="train.c", line=80)
    verdict = one_verdict(
        ranks,
        [rank.send("await", token=2) for rank in ranks],
        "MISMATCH",
        'rank 0 said "eval" at train.c:90',
        'ranks 1,2 said "save" at train.c:80',
    )
    assert (verdict.generation, verdict.missing) == (2, [])


@pytest.mark.parametrize("relaxed", [None, 1])
@pytest.mark.parametrize("labels", [("a", "b", None), (None, "a", "b"), ("a", "a", "b")])
def test_nobody_passes_a_mismatch_not_even_a_rank_without_a_label(open_ranks, labels, relaxed):
    ranks = open_ranks(3)
    waits = [r.send("wait", label=x, relaxed=relaxed) for r, x in zip(ranks, labels, strict=True)]
    for wait in waits:
        assert wait.expect("MISMATCH").generation == 1


def test_a_dropping_ranks_label_counts(open_ranks):
    stayer, dropper = open_ranks(2)
    dropper.ok("drop", label="last")
    stayer.call("wait", label="step").expect("MISMATCH", '"last"', '"step"')


def test_labels_that_differ_only_in_their_last_byte_differ(open_ranks):
    ranks = open_ranks(2)
    waits = [rank.send("wait", label="x" * 126 + str(i)) for i, rank in enumerate(ranks)]
    one_verdict(ranks, waits, "MISMATCH")


def test_call_sites_are_never_compared(open_ranks):
    first, second = open_ranks(2)
    first.ok("arrive", label="step", file="a.c", line=1)
    second.ok("wait", label="step", file="b.py", line=2)
    first.ok("await", token=1)


def test_no_label_matches_any_and_an_old_label_is_forgotten(open_ranks):
    first, second = open_ranks(2)
    rounds = [("a", "a"), ("b", None), (None, "c"), (None, "d"), ("e", None), (None, None)]
    for generation, (mine, yours) in enumerate(rounds, 1):
        first.ok("arrive", label=mine)
        second.ok("wait", label=yours)
        first.ok("await", token=generation)


def test_a_peers_next_label_is_not_mistaken_for_this_one(open_ranks):
    fast, slow = open_ranks(2)
    slow.ok("arrive", label="save")
    fast.ok("wait", label="save")
    fast.ok("arrive", label="eval")
    slow.ok("await", token=1)


def test_a_mismatch_is_told_rightly_after_many_other_labels(open_ranks):
    ranks = open_ranks(2)
    for step in range(200):
        wait_all(ranks, label=f"step {step}")
    waits = [rank.send("wait", label=f"step {i}") for i, rank in enumerate(ranks)]
    one_verdict(ranks, waits, "MISMATCH", 'rank 0 said "step 0"', 'rank 1 said "step 1"')


def test_a_label_stays_text(open_ranks):
    first, second = open_ranks(2)
    first.ok("arrive", label=b"%n\x1b[2J\n\xff", file="\r.c")
    second.call("wait", label="größe").expect("MISMATCH", r"%n\x1b[2J\x0a\xff", r"\x0d.c", "größe")


def test_a_label_beyond_the_limit_is_refused_and_counts_for_nothing(open_ranks):
    (rank,) = open_ranks(1)
    rank.call("wait", label="x" * 128).expect("LIMIT", "127")
    assert rank.ok("wait", label="x" * 127).generation == 1
