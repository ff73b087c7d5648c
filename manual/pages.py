"""Man pages, made from the programs' help and the library's headers."""

import re
from pathlib import Path

import helptext

SEE_ALSO = ["muster (1)", "libmuster (3)", "musterd (8)"]
SOCKET = helptext.Entry(
    "MUSTER_SOCKET", "The daemon's socket. Without it: the system's, else the user's own."
)
SEAT = helptext.Entry(
    "MUSTER_RANK, MUSTER_RANKS, MUSTER_JOB",
    "Rank, size and job. Without them: from torchrun, Open MPI, MPICH or Slurm.",
)
COLOUR = helptext.Entry("NO_COLOR", "Turns colour off. Only a terminal ever gets it.")
DAEMON_FILES = [
    helptext.Entry("/etc/muster/musterd.yaml", "The settings of the system's daemon."),
    helptext.Entry("~/.config/muster/musterd.yaml", "Those of a user's own."),
    helptext.Entry("/run/muster/muster.sock", "The system's socket."),
    helptext.Entry("$XDG_RUNTIME_DIR/muster/muster.sock", "A user's own socket."),
]


def _escape(text: str) -> str:
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")
    text = re.sub(r"[^\0-\x7f]", lambda found: rf"\[u{ord(found[0]):04X}]", text)
    return re.sub(r"(?m)^\.", r"\\&.", text)


def _paragraphs(blocks: list[str]) -> list[str]:
    return [f".PP\n{_escape(block)}" for block in blocks]


def _literal(text: str) -> list[str]:
    return [".PP", ".EX", _escape(text.strip("\n")), ".EE"]


def _list(entries: list[helptext.Entry]) -> list[str]:
    return [f".TP\n\\fB{_escape(e.term)}\\fR\n{_escape(e.meaning)}" for e in entries]


def _page(title: str, section: int, summary: str, version: str, body: list[str]) -> str:
    head = [
        f'.TH {title.upper()} {section} "" "Muster {version}"',
        ".nr HY 0",
        ".nh",
        ".ad l",
        ".SH NAME",
    ]
    others = ",\n".join(f".BR {page}" for page in SEE_ALSO if page.split()[0] != title)
    return "\n".join([*head, f"{title} \\- {summary}", *body, ".SH SEE ALSO", others, ""])


def _help(text: helptext.Help) -> list[str]:
    return [*_paragraphs(text.prose), *_list(text.options)]


def _program(text: helptext.Help) -> list[str]:
    body = [".SH SYNOPSIS", *_literal(text.usage), ".SH DESCRIPTION", *_help(text)]
    return [*body, *_list(text.commands), ".SH EXAMPLE", *_literal(text.example)]


def command_page(version: str, program: Path) -> str:
    top = helptext.read(program)
    body = [*_program(top), ".SH COMMANDS"]
    for command in top.commands:
        text = helptext.read(program, command.term)
        body += [f".SS muster {command.term}", *_literal(text.usage), *_help(text)]
        body += [*_paragraphs(["Example:"]), ".RS", *_literal(text.example), ".RE"]
    body += [".SH ENVIRONMENT", *_list([SOCKET, SEAT, COLOUR])]
    return _page("muster", 1, "run, watch and check barriers of GPU jobs", version, body)


def daemon_page(version: str, program: Path, settings: Path) -> str:
    body = [*_program(helptext.read(program)), ".SH SETTINGS", *_literal(settings.read_text())]
    body += [".SH FILES", *_list(DAEMON_FILES)]
    return _page("musterd", 8, "the daemon of Muster's barriers", version, body)


def _header(text: str) -> list[str]:
    """A comment alone is prose, or a heading if it is no sentence. Others go with their code."""
    text = re.sub(r"(?ms)^#ifdef.*?^#endif\n", "", text)
    text = re.sub(r"(?m)^#(ifndef|endif|include|pragma|define \w+_H$).*\n", "", text)
    text = re.sub(r" +\\\n", " \\\\\n", text)
    body = []
    for block in re.split(r"\n{2,}", text.strip()):
        found = re.fullmatch(r"(?s)(?:/\*(.*?)\*/)?\n?(.*)", block)
        assert found
        comment = re.sub(r"(?m)^ \*? ?", "", found[1] or "").strip()
        prose = comment.split("\n\n") if comment else []
        if found[2]:
            body += [*_literal(found[2]), *([".RS", *_paragraphs(prose), ".RE"] if prose else [])]
        elif prose[0].endswith("."):
            body += _paragraphs(prose)
        else:
            body += [f".SS {_escape(prose[0])}", *_paragraphs(prose[1:])]
    return body


def library_page(version: str, example: Path, *headers: Path) -> str:
    body = [".SH SYNOPSIS", *_literal("cc job.c $(pkg-config --cflags --libs muster)")]
    body += _paragraphs(["For ranks with a GPU, name muster-cuda or muster-hip instead."])
    for header in headers:
        body += [f".SH <{header.as_posix().rpartition('include/')[2]}>"]
        body += _header(header.read_text())
    body += [".SH ENVIRONMENT", *_list([SOCKET, SEAT]), ".SH EXAMPLE"]
    body += _literal(example.read_text())
    return _page("libmuster", 3, "a barrier for GPUs and their processes", version, body)
