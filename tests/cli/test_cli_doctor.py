"""`muster doctor`, with the real host worker and with mocks for the GPU's."""

import json
import os
import resource
import shutil

import pytest

from harness import BUILD, MUSTER, program
from harness.cli import muster
from harness.namespace import in_namespace


def findings(done):
    found = json.loads(done.stdout)
    assert found["is_healthy"] == (done.returncode == 0)
    return {check["check"]: check for check in found["checks"]}


def examine(status, **run):
    return findings(muster("doctor", "--host", "--json", status=status, **run))


def test_a_healthy_host_passes_and_nothing_is_left(daemon):
    found = examine(0)
    assert [found[name]["result"] for name in ("daemon", "permissions", "mode host")] == ["ok"] * 3
    assert str(daemon.socket) in found["daemon"]["text"]
    assert {"locked memory", "open files", "clock"} < found.keys()
    assert "Nothing failed" in muster("doctor", "--host", status=0).stdout
    assert daemon.status() == {"barriers": []}


def test_a_dead_store_fails(start_daemon, store):
    start_daemon({"store": {"address": str(store.socket)}})
    assert examine(0)["store"]["result"] == "ok"
    store.kill()
    found = examine(1)["store"]
    assert found["result"] == "failed" and str(store.socket) in found["text"]


def test_a_missing_daemon_fails_and_the_tests_still_run(folder, monkeypatch):
    (folder / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder / "temp"))
    found = examine(1)
    assert found["daemon"]["result"] == "failed"
    assert os.environ["MUSTER_SOCKET"] in found["daemon"]["text"]
    assert found["mode host"]["result"] == "ok"
    assert not list((folder / "temp").iterdir())


def test_no_daemon_at_the_usual_places_is_only_a_warning(folder, monkeypatch):
    first, *rest = in_namespace("mount -t tmpfs none /run")
    monkeypatch.delenv("MUSTER_SOCKET")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
    found = findings(muster(*rest, MUSTER, "doctor", "--host", "--json", program=first, status=0))
    assert found["daemon"]["result"] == "warning" and "systemctl" in found["daemon"]["fix"]


def test_a_low_limit_and_an_open_folder_get_a_fix(daemon):
    daemon.folder.chmod(0o777)
    found = examine(0, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0)))
    assert "ulimit -l" in found["locked memory"]["fix"]
    assert "chmod" in found["permissions"]["fix"]


@pytest.mark.no_asan("its runtime must be loaded first")
@pytest.mark.no_tsan("its runtime must be loaded first")
@pytest.mark.parametrize(
    ("fault", "phrase"),
    [("early", "before rank"), ("release", "do not agree"), ("generation", "got generation 2")],
)
def test_a_barrier_that_breaks_a_promise_is_caught(daemon, fault, phrase):
    env = {**os.environ, "LD_PRELOAD": str(program("faulty_wait.so")), "FAULT": fault}
    found = examine(1, env=env)["mode host"]
    assert found["result"] == "failed" and phrase in found["text"]


@pytest.fixture
def with_mock(daemon, folder):
    """Runs a copy of the CLI whose HIP worker has these `case` branches, and that sees only the
    given devices."""
    workers = folder / "cli" / "workers"
    workers.mkdir(parents=True)
    (folder / "client").symlink_to(BUILD / "client")
    (workers / "muster-doctor-host").symlink_to(BUILD / "cli/workers/muster-doctor-host")
    copy = shutil.copy(MUSTER, workers.parent)

    def run(branches, status, devices="kfd"):
        mock = workers / "muster-doctor-hip"
        mock.write_text(f'#!/bin/sh\ncase "$*" in {branches} *) echo fine;; esac\n')
        mock.chmod(0o755)
        first, *rest = in_namespace(f"mount -t tmpfs none /dev; cd /dev; touch null {devices}")
        return findings(muster(*rest, copy, "doctor", "--json", program=first, status=status))

    return run


def results(found, vendor="hip"):
    return {name: check["result"] for name, check in found.items() if name.startswith(vendor)}


def test_each_card_pair_and_mode_is_tried(with_mock):
    branches = 'count) echo 3;; "pair 0 2") echo no link; exit 77;; "mode parked") kill -9 $$;;'
    found = with_mock(branches, 1)
    fine = ["card 0", "card 1", "card 2", "pair 0-1", "pair 1-2", "mode peer", "mode pinned"]
    rest = {"hip pair 0-2": "warning", "hip mode parked": "failed"}
    assert results(found) == {f"hip {name}": "ok" for name in fine} | rest
    assert found["hip pair 0-2"]["text"] == "no link" and "XGMI" in found["hip pair 0-2"]["fix"]
    assert "status 137" in found["hip mode parked"]["text"]


def test_a_bad_card_ends_the_vendors_tests(with_mock):
    found = with_mock('count) echo 2;; "card 1") echo no code for it; exit 1;;', 1)
    assert results(found) == {"hip card 0": "ok", "hip card 1": "failed", "hip": "skipped"}
    assert "archs_hip" in found["hip card 1"]["fix"]


def test_having_no_card_is_a_fault_only_beside_a_driver(with_mock):
    branches = "count) echo no runtime >&2; exit 127;;"
    found = with_mock(branches, 0, devices="")
    assert (found["hip"]["result"], found["cuda"]["result"]) == ("skipped", "skipped")
    found = with_mock(branches, 1, devices="kfd nvidiactl")
    assert "no runtime" in found["hip"]["text"] and "rocminfo" in found["hip"]["fix"]
    assert "-Dcuda=enabled" in found["cuda"]["fix"]


@pytest.mark.parametrize(("vendor", "device"), [("cuda", "/dev/nvidiactl"), ("hip", "/dev/kfd")])
def test_a_real_worker_says_why_there_is_no_card(daemon, vendor, device):
    if not (BUILD / f"cli/workers/muster-doctor-{vendor}").exists() or os.path.exists(device):
        pytest.skip(f"needs a build with {vendor}, and no such card")
    found = findings(muster("doctor", "--json"))[vendor]
    assert found["result"] == "skipped" and found["text"].startswith("no card: ")


def test_a_sites_daemon_that_is_down_is_not_taken_for_having_no_store(folder, monkeypatch):
    monkeypatch.delenv("MUSTER_SOCKET")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
    setup = "mount -t tmpfs none /run; mount -t tmpfs none /etc"
    unshare, *words = in_namespace(f"{setup}; mkdir /etc/muster; : >/etc/muster/musterd.yaml")
    store = findings(muster(*words, MUSTER, "doctor", "--host", "--json", program=unshare))["store"]
    assert "not tested" in str(store) and "musterd --check" in str(store)
