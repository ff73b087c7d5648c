"""The scripts that turn reports of `muster bench` into the performance page's tables and chart."""

import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from harness import DEADLINE_S, ROOT
from harness.cli import muster


def script(name, *arguments, python=sys.executable):
    command = [python, "-B", ROOT / "bench" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=5 * DEADLINE_S)


def python_with(module):
    """The distribution's packages are for its own Python, which may not be pytest's."""
    for python in filter(shutil.which, (sys.executable, "/usr/bin/python3")):
        command = [python, "-c", f"import {module}"]
        if subprocess.run(command, capture_output=True, timeout=DEADLINE_S).returncode == 0:
            return python
    pytest.skip(f"no Python has {module}")


def kernel_report(path, medians):
    place = {"suite": "kernel", "ranks": 2, "unit": "ns", "cards": 1, "mps": True}
    results = [place | {"hardware": "<$Card$>", "form": f, "median": m} for f, m in medians.items()]
    path.write_text(json.dumps({"version": 1, "versions": {"Peer": "3.9"}, "results": results}))
    return path


@pytest.fixture
def report(folder):
    medians = {"muster block": 1250, "bare flag": 1000, "NVSHMEM warp": 5000, "NVSHMEM block": 2500}
    return kernel_report(folder / "report.json", medians)


def test_tables_compare_with_the_peers_best_form(report):
    lines = script("tables.py", report).stdout.splitlines()
    assert "| NVSHMEM's best barrier | 2.50 |" in lines
    assert "| Block, against NVSHMEM | 2.00 |" in lines
    assert "| Block, against a bare flag | 0.80 |" in lines


def test_no_ratio_mixes_two_runs(report, folder):
    later = kernel_report(folder / "later.json", {"muster block": 1000})
    said = script("tables.py", report, later).stdout
    assert "128 threads** | 1.00 |" in said and "against" not in said


def test_tables_read_a_real_report(folder, own_world):
    done = muster("bench", "--json", "--only", "scale", "--ranks", 2, "--rounds", 1, status=0)
    (folder / "real.json").write_text(done.stdout)
    assert "| Host, against a pthread barrier |" in script("tables.py", folder / "real.json").stdout


def test_another_file_is_refused(folder):
    (folder / "other.json").write_text("[]")
    done = script("tables.py", folder / "other.json")
    assert done.returncode == 1 and "muster bench --json" in done.stderr


def test_the_chart_shows_wins_losses_and_the_setting(report, folder, monkeypatch):
    monkeypatch.setenv("MPLCONFIGDIR", str(folder))
    done = script("chart.py", report, "-o", folder / "chart.svg", python=python_with("matplotlib"))
    assert done.returncode == 0, done.stderr
    texts = {text.strip() for text in ElementTree.parse(folder / "chart.svg").getroot().itertext()}
    assert {"2.00", "0.80", "2 ranks", "one <$Card$>, shared under MPS", "Peer 3.9"} <= texts
