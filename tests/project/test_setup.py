"""What tools/demo and tools/test share."""

import shutil
import subprocess

import pytest

from harness import ROOT

PROJECT = """
project('optional')
if dependency('installed-later', required: false).found()
  configure_file(output: 'found', configuration: {})
endif
"""


@pytest.mark.skipif(not shutil.which("meson"), reason="needs meson")
def test_a_build_folder_finds_what_was_installed_since_it_was_set_up(folder, monkeypatch):
    def configure():
        script = ["bash", "-ec", 'source "$0"; configure build', ROOT / "tools/setup.sh"]
        subprocess.run(script, cwd=folder, check=True)
        return (folder / "build/found").exists()

    (folder / "meson.build").write_text(PROJECT)
    monkeypatch.setenv("PKG_CONFIG_PATH", str(folder))
    assert not configure()
    (folder / "installed-later.pc").write_text("Name: later\nDescription: later\nVersion: 1\n")
    assert configure()
