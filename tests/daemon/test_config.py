"""The config file, through `musterd --check`."""

import subprocess

import pytest

from harness import DEADLINE_S, MUSTERD, ROOT

EXAMPLE = (ROOT / "config" / "musterd.yaml").read_text()
SAMPLE = "warn_after: 500ms\nlimits:\n  barriers_per_user: 7\n"


@pytest.fixture
def check(folder):
    def run(text, *flags):
        if text is not None:
            (folder / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        command = [MUSTERD, *(flags or ["--check", "--config", "c.yaml"])]
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, timeout=DEADLINE_S
        )

    return run


def settings(done):
    assert (done.returncode, done.stderr) == (0, "")
    return dict(line.split(": ") for line in done.stdout.splitlines())


@pytest.mark.parametrize("text", ["", "\ufeff", "# only this\n", "---\n", "{}", "limits:", EXAMPLE])
def test_a_file_that_says_nothing_new_gives_the_defaults(check, text):
    found = settings(check(text))
    assert found == settings(check(None, "--check"))
    assert (found["default_timeout"], found["warn_after"]) == ("10m", "10s")


def test_the_example_and_the_manual_have_every_key(check):
    found = settings(check(EXAMPLE.replace("\n#admin_group: adm", "\nadmin_group: 0")))
    manual = (ROOT / "docs/reference/daemon.md").read_text()
    for key in [*found, "state_dir"]:
        assert f"{key.split('.')[-1]}: " in EXAMPLE
        assert f"`{key}`" in manual


@pytest.mark.parametrize(
    "text",
    [
        SAMPLE,
        "\ufeff" + SAMPLE.replace("\n", "\r\n"),
        SAMPLE.encode("utf-16"),
        f"---\n{SAMPLE}...\n",
        '{"warn_after": "0.5 s", "limits": {"barriers_per_user": 7}}',
        "limits.barriers_per_user: '7'  # seven\nwarn_after: 500ms",
    ],
)
def test_ways_to_write_one_file_mean_the_same(check, text):
    found = settings(check(text))
    assert (found["warn_after"], found["limits.barriers_per_user"]) == ("500ms", "7")


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("warn_after", "1.5s", "1500ms"),
        ("warn_after", "600s", "10m"),
        ("warn_after", "10 min", "10m"),
        ("default_timeout", "0.25h", "15m"),
        ("default_timeout", "365d", "365d"),
        ("limits.memory_per_user", "1.5GiB", "1536MiB"),
        ("limits.memory_per_user", "2000 MB", "2GB"),
    ],
)
def test_units_are_converted(check, key, written, meant):
    assert settings(check(f"{key}: {written}"))[key] == meant


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ("\nwarn_afer: 1s", "2: warn_afer: no such key; the nearest is warn_after"),
        ("timeout: 1s", "1: timeout: no such key; the nearest is default_timeout"),
        ("Socket: /s", "1: Socket: no such key; the nearest is socket"),
        ("barriers_per_user: 1", "1: barriers_per_user: no such key; the nearest is limits.barr"),
        ("limits:\n  memory: 1GiB", "2: limits.memory: no such key; the nearest is limits.memory_"),
        ('"\\e[2J": 1', r"1: \x1b[2J: no such key"),
        ("warn_after: 10", '1: warn_after: "10" has no unit'),
        ("warn_after: 1.000s", '1: warn_after: "1.000s" is no duration'),
        ("warn_after: -1s", '1: warn_after: "-1s" is no duration'),
        ("warn_after: 0s", '1: warn_after: "0s" is out of range'),
        ("warn_after: 18446744073709551617ms", '1: warn_after: "18446744073709551617ms" is out'),
        ("warn_after:\nversion: 1", "1: warn_after: has no value"),
        ("warn_after: [1s]", "1: warn_after: takes one plain value"),
        ("warn_after: 1s\nwarn_after: 2s", "2: warn_after: was already set on line 1"),
        ("limits.memory_per_user: 4096", '1: limits.memory_per_user: "4096" has no unit'),
        ("limits.barriers_per_user: 4,096", '1: limits.barriers_per_user: "4,096" is no whole'),
        ("metrics.port: 65536", '1: metrics.port: "65536" is out of range'),
        ("metrics.address: localhost", '1: metrics.address: "localhost" is no IP address'),
        ("metrics.address: 0.0.0.0:9469", '1: metrics.address: "0.0.0.0:9469" is no IP address'),
        ("limits: 5", "1: limits: is a section"),
        ("version: 2", '1: version: "2" is out of range; this musterd reads version 1'),
        ("socket: run/s", '1: socket: "run/s" is no absolute path'),
        ("socket: /" + "s" * 107, "1: socket: has 108 bytes"),
        ("\n\nadmin_group: no-such-group", '3: admin_group: there is no group "no-such-group"'),
        ("limits:\n\tbarriers_per_user: 1", "2: not YAML"),
        ("warn_after = 1s", "1: expected 'key: value'"),
        ("version: 1\n---\nwarn_after: 1s", "3: a second document"),
        (b"version: 1\n# caf\xe9\n\n", "2: not text"),
        pytest.param("#" * (1 << 20), " is larger than 256 KiB", id="huge"),
        (None, " cannot read it: No such file"),
    ],
)
def test_an_error_gives_the_line_the_key_and_the_cause(check, text, start):
    done = check(text)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert done.stderr.startswith(f"musterd: c.yaml:{start}")


def test_a_bad_config_starts_nothing(check, folder):
    assert check("warn_after: 10", "--config", "c.yaml", "--socket", "s").returncode == 1
    assert not list(folder.glob("s.*")) and not (folder / "s").exists()


@pytest.mark.parametrize(
    ("text", "phrase"), [("warn_after:\xa01s", "no-break spaces"), (f"```\n{SAMPLE}```", "```")]
)
def test_what_pasting_brings_along_is_named(check, text, phrase):
    assert phrase in check(text).stderr
