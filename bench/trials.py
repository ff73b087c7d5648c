#!/usr/bin/env python3
"""Counts how often Muster names exactly the rank at fault, and how often it names a healthy one.

Each run is an MPI job under `muster exec`, with a daemon of its own. Half of the runs have a
planted hang, death, mismatch or straggler. MUSTER_BUILD names the build folder, which must have
been made with Open MPI. A run's plan follows from --seed and its number, so --only repeats it.
"""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

BUILD = Path(os.environ.get("MUSTER_BUILD", "build")).resolve()
MUSTER, MUSTERD, RANK = BUILD / "cli/muster", BUILD / "daemon/musterd", BUILD / "bench/trial-rank"
WARN_AFTER_S = 1
STEPS_S = 1.2  # How long all steps of a healthy run take.
GIVE_UP_S = 30
FAULTS = {
    "hang": ["sleep", "spin"],
    "death": ["kill", "abort", "exit"],
    "mismatch": ["skip", "operation", "count"],
    "straggler": [""],
}
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    # Runs go side by side, so they must not all take the first cores, or spin on them.
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    # Shared memory and loopback only, which also makes a start quicker.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
}


@dataclasses.dataclass
class Plan:
    """A job. But for `kind` and `ranks`, the fields are the arguments of trial_rank.c."""

    kind: str  # A key of FAULTS, or "healthy".
    ranks: int
    width: int  # The ranks form a grid with rows of this length. The last row may be shorter.
    groups: str  # For each collective of a step: world, row or column.
    operations: str  # For each: all-reduce, all-gather, barrier or broadcast (c).
    steps: int
    step_ms: float
    jitter: float  # The standard deviation of a rank's work, as a share of it.
    checkpoint: int  # The step before which rank 0 works alone for a while, or -1.
    seed: int
    rank: int  # The rank at fault,
    phase: int  # before which of a step's collectives,
    step: int  # and in which step.
    fault: str
    delay: float  # What that rank loses in every step, as a share of the step.

    def group_size(self) -> int:
        """Of the group at which the fault is planted."""
        same: dict[str, Callable[[int], int]] = {
            "w": lambda rank: 0,
            "r": lambda rank: rank // self.width,
            "c": lambda rank: rank % self.width,
        }
        place = same[self.groups[self.phase]]
        return sum(place(rank) == place(self.rank) for rank in range(self.ranks))


def plan_of(seed: int, number: int) -> Plan:
    """Even numbers have a fault, of each kind in turn. Odd numbers are healthy."""
    rng = random.Random(f"{seed} {number}")
    kind = "healthy" if number % 2 else list(FAULTS)[number // 2 % len(FAULTS)]
    ranks, step_ms = rng.randint(3, 8), rng.uniform(10, 25)
    groups = rng.choice(["w", "www", "rw", "rc", "rcw", "rrcw", "wrcrcw"])
    # Some collective of each group must make its ranks wait for each other.
    operations = "".join(
        rng.choice("rrgbc" if group in groups[index + 1 :] else "rrgb")
        for index, group in enumerate(groups)
    )
    steps = round(1000 * STEPS_S / step_ms)
    plan = Plan(
        kind=kind,
        ranks=ranks,
        width=rng.randint(2, ranks - 1),
        groups=groups,
        operations=operations,
        steps=steps,
        step_ms=round(step_ms, 2),
        jitter=round(rng.uniform(0.005, 0.03), 4),
        checkpoint=rng.choice([-1, rng.randrange(steps)]),
        seed=rng.randrange(2**16),
        rank=0,
        phase=0,
        step=rng.randrange(steps // 2),
        fault=rng.choice(FAULTS.get(kind, [""])),
        delay=0,
    )
    while True:  # Alone in its group, a rank cannot call the wrong thing.
        plan.rank, plan.phase = rng.randrange(ranks), rng.randrange(len(groups))
        if kind != "mismatch" or plan.group_size() > 1:
            break
    if plan.fault == "count" and operations[plan.phase] == "b":  # A barrier has no count.
        plan.fault = "operation"
    if kind == "straggler":  # From 5% to 100%, with as many below 10% as above 50%.
        plan.delay = round(0.05 * math.exp(rng.uniform(0, math.log(20))), 4)
    elif kind == "healthy":  # No real job's ranks are exactly alike.
        plan.delay = round(rng.choice([0, rng.uniform(0, 0.01)]), 4)
    return plan


@dataclasses.dataclass
class Outcome:
    named: set[int] = dataclasses.field(default_factory=set)
    asked_s: float | None = None  # From a hang's start until `why` gave its rank and line,
    unasked_s: float | None = None  # and until `muster exec` did.
    trouble: str = ""
    evidence: str = ""


class Run:
    """One job and its daemon."""

    def __init__(self, folder: Path):
        self.folder, self.log = folder, folder / "job.log"
        self.give_up_at = time.monotonic() + GIVE_UP_S
        self.env = {key: text for key, text in os.environ.items() if not key.startswith("MUSTER_")}
        self.env |= OPEN_MPI | {"MUSTER_SOCKET": str(folder / "socket"), "TMPDIR": str(folder)}

    @contextlib.contextmanager
    def started(self, log: Path, *command: object) -> Iterator["subprocess.Popen[bytes]"]:
        with log.open("wb") as out:
            process = subprocess.Popen(
                list(map(str, command)),
                env=self.env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def wait_until(self, holds: Callable[[], object], what: str, pause_s: float = 0.01) -> None:
        while not holds():
            if time.monotonic() > self.give_up_at:
                raise TimeoutError(f"gave up waiting for {what}")
            time.sleep(pause_s)

    def muster(self, *words: str) -> str:
        command = [str(MUSTER), *words]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True, check=False)
        return done.stdout

    def ask(self, command: str) -> Any:
        return json.loads(self.muster(command, "--json"))

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def planted(self) -> "re.Match[str] | None":
        return re.search(r"^planted (\S+) (\S+)$", self.output(), re.MULTILINE)

    def told(self) -> str:
        """What `muster exec` has said of the job."""
        return "".join(self.output().partition("muster: ")[1:])


def culprits(why: Any) -> set[int]:
    return {rank for job in why["jobs"] for rank in job["culprits"]}


def stragglers(history: Any) -> set[int]:
    return {rank for job in history["jobs"] for each in job["stragglers"] for rank in each["ranks"]}


def follow_hang(run: Run, plan: Plan, outcome: Outcome) -> None:
    run.wait_until(run.planted, "the hang")
    planted = run.planted()
    assert planted
    since, line = float(planted[1]), re.compile(re.escape(planted[2]) + r"\b")

    def is_told() -> bool:
        if outcome.asked_s is None:
            why = run.ask("why")
            if culprits(why) == {plan.rank} and line.search(json.dumps(why)):
                outcome.asked_s = time.monotonic() - since
        return bool(run.told())

    run.wait_until(is_told, "the unasked diagnosis")
    run.wait_until(lambda: line.search(run.told()), "the line in the unasked diagnosis")
    outcome.unasked_s = time.monotonic() - since
    is_told()


def follow(run: Run, plan: Plan, job: "subprocess.Popen[bytes]", outcome: Outcome) -> None:
    if plan.kind == "hang":
        follow_hang(run, plan, outcome)
    elif plan.fault:
        run.wait_until(lambda: job.poll() is not None or run.told(), "an end or a diagnosis")
    else:

        def has_ended() -> bool:
            outcome.named |= culprits(run.ask("why"))
            return job.poll() is not None

        run.wait_until(has_ended, "the job's end", pause_s=0.3)
        history = run.ask("history")
        outcome.named |= stragglers(history)
        if job.returncode != 0 or run.told() or not any(j["is_judged"] for j in history["jobs"]):
            outcome.trouble = "the job failed, was diagnosed or was not judged"
    if plan.fault and not run.planted():
        outcome.trouble = "the job did not get as far as its fault"
    outcome.named |= culprits(run.ask("why"))


def trial(plan: Plan) -> Outcome:
    outcome = Outcome()
    words = [f"{key}={value}" for key, value in dataclasses.asdict(plan).items()]
    with tempfile.TemporaryDirectory(prefix="muster-trial-") as name:
        run = Run(folder := Path(name))
        (folder / "musterd.yaml").write_text(f"warn_after: {WARN_AFTER_S}s\n")
        daemon = [MUSTERD, "--config", "musterd.yaml", "--state-dir", folder / "state"]
        command = [MUSTER, "exec", "--", "mpirun", "-n", plan.ranks, RANK, *words]
        with run.started(folder / "musterd.log", *daemon):
            run.wait_until(lambda: run.muster("status"), "the daemon")
            with run.started(run.log, *command) as job:
                try:
                    follow(run, plan, job, outcome)
                except (TimeoutError, json.JSONDecodeError) as error:
                    outcome.trouble = str(error)
                if not is_right(plan, outcome):
                    view = ["why"] if plan.fault else ["history", "--last", "0"]
                    outcome.evidence = run.output() + run.muster(*view)
    return outcome


def is_right(plan: Plan, outcome: Outcome) -> bool:
    return not outcome.trouble and outcome.named == ({plan.rank} if plan.kind in FAULTS else set())


def print_times(title: str, times: list[float | None]) -> None:
    known = [each for each in times if each is not None]
    if known:
        figures = f"median {statistics.median(known):.2f} s, longest {max(known):.2f} s"
        print(f"{title}: {figures}, in {len(known)} of {len(times)} hangs")


def print_summary(results: list[tuple[Plan, Outcome]]) -> None:
    print(f"\n{'':10} {'runs':>5} {'right':>6} {'wrong rank':>11} {'nobody':>7} {'trouble':>8}")
    for title in [*FAULTS, "all faults", "healthy"]:
        kinds = list(FAULTS) if title == "all faults" else [title]
        own = [(plan, outcome) for plan, outcome in results if plan.kind in kinds]
        missed = [outcome for plan, outcome in own if not is_right(plan, outcome)]
        trouble = sum(bool(outcome.trouble) for outcome in missed)
        wrong = sum(bool(outcome.named) and not outcome.trouble for outcome in missed)
        nobody = len(missed) - trouble - wrong
        print(
            f"{title:10} {len(own):5} {len(own) - len(missed):6} {wrong:11} {nobody:7} {trouble:8}"
        )
    hangs = [outcome for plan, outcome in results if plan.kind == "hang"]
    print_times("Until `why` names rank and line", [each.asked_s for each in hangs])
    unasked = f"Until the unasked diagnosis, with warn_after {WARN_AFTER_S} s"
    print_times(unasked, [each.unasked_s for each in hangs])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400, help="half of them healthy (400)")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1, help="runs side by side; each wants 8 cores")
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="just these runs")
    parser.add_argument("--verbose", action="store_true", help="show the output of each miss")
    options = parser.parse_args()
    for program in (MUSTER, MUSTERD, RANK):
        if not program.exists():
            parser.error(f"there is no {program}; set MUSTER_BUILD to a build with Open MPI")
    numbers = options.only or range(options.runs)
    plans = [plan_of(options.seed, number) for number in numbers]
    results = []
    with ThreadPoolExecutor(options.jobs) as pool:
        for number, plan, outcome in zip(numbers, plans, pool.map(trial, plans), strict=True):
            results.append((plan, outcome))
            if not is_right(plan, outcome):
                what = outcome.trouble or f"named {sorted(outcome.named)}"
                print(f"Run {number}: {what}; group of {plan.group_size()}; {plan}", flush=True)
                print(outcome.evidence if options.verbose else "", end="")
    print_summary(results)
    return 0 if all(is_right(plan, outcome) for plan, outcome in results) else 1


if __name__ == "__main__":
    sys.exit(main())
