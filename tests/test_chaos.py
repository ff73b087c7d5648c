"""The promises hold through kills, stops, delays, aborts, clock steps and daemon restarts."""

import time

import pytest

from harness.chaos import Chaos


def test_the_promises_hold_in_chaos(daemon, spawn, new_ledger, pytestconfig):
    generations, faults, ranks, seed = (
        pytestconfig.getoption(f"chaos_{name}")
        for name in ("generations", "faults", "ranks", "seed")
    )
    chaos = Chaos(daemon, spawn, new_ledger, seed, ranks, gap=generations // faults + 1)
    started = time.monotonic()
    chaos.run(generations, faults)
    print(
        f"\nseed {seed}: {chaos.generations:,} generations, {chaos.faults.total():,} faults and "
        f"{chaos.rounds:,} rounds in {time.monotonic() - started:.0f} s: {dict(chaos.faults)}"
    )


def test_chaos_catches_a_planted_early_pass(daemon, spawn, new_ledger):
    chaos = Chaos(daemon, spawn, new_ledger, seed=1, most_ranks=3, gap=100, plant="early_pass")
    with pytest.raises(AssertionError, match="passed early"):
        chaos.run(generations=10_000, faults=10)
