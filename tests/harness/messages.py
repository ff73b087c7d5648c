"""The messages in the C sources, and the names in them that only a C programmer can use."""

import functools
import re
from collections.abc import Iterator

from .build import ROOT

_LITERAL = r'"((?:\\.|[^"\\])*)"'
# Comments, characters and assertions are matched too, so that the quotes in them are skipped.
_TOKEN = re.compile(
    rf"/\*.*?\*/|'(?:\\.|[^'\\])'|#include[^\n]*|(?:_S|s)tatic_assert\(.*?\);"
    rf"|(?P<text>{_LITERAL}(?:[\sA-Z_]*(?:PRI\w+\s*)?{_LITERAL})*)",
    re.DOTALL,
)


def messages(*folders: str) -> Iterator[tuple[str, str]]:
    """The file and the text of each string of several words."""
    for path in sorted(path for folder in folders for path in (ROOT / folder).rglob("*.[ch]")):
        for token in _TOKEN.finditer(path.read_text()):
            text = "".join(re.findall(_LITERAL, token["text"] or ""))
            if " " in text:
                yield str(path.relative_to(ROOT)), text


@functools.cache
def _c_name() -> re.Pattern[str]:
    """Constants are taken from the headers, since environment variables look just like them."""
    headers = "".join(path.read_text() for path in ROOT.glob("*/include/**/*.h"))
    code = re.sub(r"/\*.*?\*/", "", headers, flags=re.DOTALL)
    constants = "|".join(sorted(set(re.findall(r"\bMUSTER_\w+", code))))
    return re.compile(
        rf"\b(?:muster(?:_|::)\w+|{constants}|MUSTER_\w+_(?=\*)|NULL|\w+_ms|first_generation"
        r"|launch_id|in the options)\b"
    )


def c_names(text: str) -> list[str]:
    return _c_name().findall(text)
