"""Messages in the C sources suit callers in every language, and use the glossary's words."""

import re

from harness.build import ROOT
from harness.messages import c_names, messages

# The starts of the messages that may name C.
ABOUT_C = (
    # Only a C caller can make these mistakes.
    "the barrier is NULL;",
    "the watch is NULL;",
    "info is NULL;",
    "metrics is NULL;",
    "there is no kind %d;",
    "colour %d is negative;",
    "options.size is %u;",
    "first_generation is %",
    # All ranks get one verdict, whatever their languages.
    "muster_broadcast from rank",
    ": two blocks, warps or threads of one kernel",
    # C's spellings of the terms.
    "the rank in the options",
    "rank and ranks in the options",
    "the option this_host",
)
CODE_WORD = re.compile(
    r"\b(?:seat(?:s|ed)?|slots?|journals?|prox(?:y|ies)|canvass(?:es)?|deserted|segments?|handles?"
    r"|hand(?:s|ed)? .*back)\b",
    re.IGNORECASE,
)
# Names from outside the code, which only look like its words.
OTHER_MEANINGS = re.compile(r"systemd's journal|MPICH's proxy|device handle|no Canvass")


def test_the_libraries_and_the_daemons_refusals_name_no_c():
    """Word a new message so that it suits every language, or give it an error_term()."""
    found = [
        (file, text)
        for file, text in messages("client", "common", "gpu", "daemon")
        if (c_names(text) or "option this_host" in text)
        and not text.startswith(ABOUT_C)
        and file != "daemon/metrics.c"
    ]
    assert not found


def test_c_and_python_spell_every_term():
    def terms(file):
        return set(re.findall(r"\bTERM_\w+", (ROOT / file).read_text()))

    assert terms("client/error.h") == terms("client/failure.c") == terms("python/native/module.c")


def test_no_message_has_a_word_of_the_code():
    folders = ("client", "common", "gpu", "daemon", "cli", "config", "adapters", "python")
    found = [
        (file, text)
        for file, text in messages(*folders)
        if CODE_WORD.search(OTHER_MEANINGS.sub("", text))
    ]
    assert not found
