"""Follows a page as a reader would: types its commands, and compares the output that it shows."""

import re
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from .build import MUSTER, ROOT
from .docs import snippets
from .mpi import QUIET
from .python import TORCH_PYTHON, finish, started
from .waiting import DEADLINE_S, wait_until

# What differs from run to run. Ranks, generations and line numbers do not.
VARYING = r"""(?x) \d{4}-\d\d-\d\d\ [\d:]+ | [\d.]+\ (?:[num]?s)\b | pid\ \d+ | <?\d+%
                 | [\w./-]*examples/ | kernel-\d+-\w+"""


@dataclass(frozen=True)
class Step:
    command: str
    shown: list[str]  # Lines of its output. Others may stand between them.

    def is_shown_in(self, output: str) -> bool:
        lines = map(steady, output.splitlines())
        return all(steady(line) in lines for line in self.shown if line not in ("", "..."))


def steady(line: str) -> str:
    return " ".join(re.sub(VARYING, "*", line).split())


def steps_of(page: str) -> list[Step]:
    steps = []
    for snippet in snippets("sh", "console"):
        if snippet.page != ROOT / page:
            continue
        for line in snippet.text.replace("\\\n", "").splitlines():
            if snippet.language == "sh" or line.startswith("$ "):
                steps.append(Step(line.removeprefix("$ "), []))
            else:
                steps[-1].shown.append(line)
    return steps


def step_of(page: str, words: str) -> Step:
    (step,) = [step for step in steps_of(page) if words in step.command]
    return step


class Terminal:
    """A shell in a folder that has the examples, with this build's Muster and no daemon.

    `enter` is a command that leads to another host."""

    def __init__(self, stack: ExitStack, folder: Path, path: str, enter=(), **env: object):
        self._stack, self._folder, self._enter = stack, folder, enter
        self._lines = [f"cd {folder}"]
        if not (folder / "examples").exists():
            (folder / "examples").symlink_to(ROOT / "examples")
        python = Path(TORCH_PYTHON).parent
        self._env = {"MUSTER_SOCKET": "", "MUSTER_STATE_DIR": "", "XDG_RUNTIME_DIR": folder}
        self._env |= QUIET | {"OMPI_MCA_rmaps_base_oversubscribe": 1}
        self._env |= {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
        self._env |= {"PET_LOCAL_ADDR": "127.0.0.1"} if not enter else {}
        self._env |= env | {"PATH": f"{MUSTER.parent}:{python}:{path}"}

    def define(self, line: str) -> None:
        self._lines.append(line)

    def _started(self, command: str):
        script = "\n".join([*self._lines, command])
        return started(*self._enter, "bash", "-c", script, **self._env)

    def run(self, step: Step, status: int = 0) -> str:
        if step.command.startswith("export "):
            self.define(step.command)
        with self._started(step.command) as process:
            output = finish(process, status)
        assert step.is_shown_in(output), output
        return output

    def start(self, step: Step):
        """For a job that hangs. It is ended with the test."""
        return self._stack.enter_context(self._started(step.command))

    def repeat(self, step: Step) -> None:
        """Until the output is as shown."""
        outputs = [""]

        def is_shown() -> bool:
            with self._started(step.command) as process:
                outputs.append(process.communicate(timeout=DEADLINE_S)[0])
            return step.is_shown_in(outputs[-1])

        try:
            wait_until(is_shown, step.command, 4 * DEADLINE_S)
        except AssertionError as error:
            raise AssertionError(f"{error}; last it said:\n{outputs[-1]}") from None
