"""The README and the pages in docs/, and the snippets in them."""

import re
import subprocess
import textwrap
from dataclasses import dataclass
from pathlib import Path

from .build import ROOT

PAGES = [ROOT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING")]
PAGES += sorted(ROOT.glob("docs/**/*.md"))
FENCE = re.compile(r"^```(\S*)\n(.*?)^```$", re.M | re.S)
INCLUDES = [f"-I{ROOT}/{part}/include" for part in ("proto", "client", "gpu")]


@dataclass(frozen=True)
class Snippet:
    page: Path
    line: int  # Of the text's first.
    language: str
    text: str

    def __str__(self) -> str:
        return f"{self.page.relative_to(ROOT)}:{self.line}"

    @property
    def needs_card(self) -> bool:
        return bool(re.search(r"muster_gpu_|__global__|cuda[A-Z]|torch\.cuda|cupy", self.text))

    @property
    def is_from_example(self) -> bool:
        """It runs as a part of that example."""
        words = " ".join(self.text.split())
        return any(words in " ".join(p.read_text().split()) for p in ROOT.glob("examples/*.py"))

    @property
    def located(self) -> str:
        """The text, such that a C compiler's errors point into the page."""
        return f'#line {self.line} "{self.page}"\n{self.text}'

    def within(self, context: str) -> str:
        """The context, with the text in place of the line SNIPPET."""
        return re.sub(
            r"(?m)^( *)SNIPPET$", lambda place: textwrap.indent(self.text, place[1]), context
        )


def snippets(*languages: str) -> list[Snippet]:
    """Those in these languages, or all. Output that is only shown has the language ""."""
    found = []
    for page in PAGES:
        text = page.read_text()
        for fence in FENCE.finditer(text):
            found.append(Snippet(page, text.count("\n", 0, fence.start(2)) + 1, fence[1], fence[2]))
    return [snippet for snippet in found if not languages or snippet.language in languages]


def prose(page: Path) -> str:
    return FENCE.sub("", page.read_text())


def compile_cleanly(*command: object) -> None:
    words = [*map(str, command), *INCLUDES]
    done = subprocess.run(words, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
