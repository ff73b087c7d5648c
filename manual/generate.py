#!/usr/bin/env python3
"""generate.py VERSION OUTPUT INPUT...: writes the man page or the completion that OUTPUT names."""

import re
import sys
from collections.abc import Callable
from pathlib import Path

import helptext
import pages


def completion(_version: str, program: Path) -> str:
    """Fills in the template's table: each command's options, with "=" and any value's name."""
    rows = []
    for command in helptext.read(program).commands:
        words = []
        for option in helptext.read(program, command.term).options:
            value = "".join(re.findall(r" ([A-Z]+)", option.term)[:1])
            names = re.findall(r"(?:^| )(--?[a-z][a-z-]*)", option.term)
            words += [f"{name}={value}" if value else name for name in names]
        rows.append(f"        [{command.term}]='{' '.join([*words, '--help'])}'\n")
    template = Path(__file__).with_name("completion.bash").read_text()
    return re.sub(r" *# The build puts.*\n", "".join(rows), template)


WRITERS: dict[str, Callable[..., str]] = {
    "muster.1": pages.command_page,
    "musterd.8": pages.daemon_page,
    "libmuster.3": pages.library_page,
    "muster": completion,
}

if __name__ == "__main__":
    version, output, *inputs = sys.argv[1:]
    Path(output).write_text(WRITERS[Path(output).name](version, *map(Path, inputs)))
