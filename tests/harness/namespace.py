"""Runs a program with a view of the machine that the test has made."""

import subprocess

import pytest


def in_namespace(setup: str, *flags: str) -> list[str]:
    """The words to put before a command. setup is shell text that runs in its mount namespace."""
    words = ["unshare", "--map-root-user", "--mount", *flags]
    words += ["sh", "-ec", f'{setup}; exec "$@"', "sh"]
    tried = subprocess.run([*words, "true"], capture_output=True, text=True, check=False)
    if tried.returncode:
        pytest.skip(f"needs namespaces: {tried.stderr.strip()}")
    return words
