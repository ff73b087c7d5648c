"""Reads what the programs print for --help."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Entry:
    """An option or a command: an indented term, two spaces or more, and its meaning."""

    term: str
    meaning: str


@dataclass
class Help:
    usage: str
    prose: list[str]
    options: list[Entry]
    commands: list[Entry]
    example: str


def _entries(block: str) -> list[Entry]:
    entries: list[Entry] = []
    for line in block.splitlines():
        if entries and re.match(r" {3,}[^ -]", line):
            entries[-1].meaning = f"{entries[-1].meaning} {line.strip()}".strip()
        else:
            term, _, meaning = line.strip().partition("  ")
            entries.append(Entry(term, meaning.strip()))
    return entries


def read(program: Path, *words: str) -> Help:
    command = [str(program.absolute()), *words, "--help"]
    usage, *blocks = subprocess.check_output(command, encoding="utf-8").strip().split("\n\n")
    found = Help(usage.removeprefix("Usage: "), [], [], [], "")
    for block in blocks:
        head, _, rest = block.partition("\n")
        if head == "Commands:":
            found.commands = [Entry(*line.split(None, 1)) for line in rest.splitlines()]
        elif head.startswith("Example"):
            found.example = re.sub(r"(?m)^  ", "", rest)
        elif head.startswith("  -"):
            found.options += _entries(block)
        else:
            found.prose.append(block)
    return found
