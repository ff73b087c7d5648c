"""`meson install` gives headers, libraries, pkg-config files and programs that can be moved."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import BUILD, ROOT
from harness.cli import muster
from harness.docs import snippets
from harness.mpi import Mpi

STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
LANGUAGES = {"c": ["cc", "-x", "c", "-std=c99"], "c++": ["c++", "-x", "c++", "-std=c++11"]}
COUNT_CARDS = """#include <muster/gpu.h>
int main(void) { int n; return *muster_code_name(muster_gpu_count(&n)) != 'M'; }
"""


def run(*command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **keywords)
    assert done.returncode == 0, f"{command}:\n{done.stdout}{done.stderr}"
    return done.stdout


def introspect(name):
    return json.loads((BUILD / "meson-info" / f"{name}.json").read_text())


class Install:
    """Staged under DESTDIR, and so at another place than the build was set up for."""

    def __init__(self, stage, options):
        run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", stage)
        self.stage = stage
        prefix = Path(options["prefix"])
        self.bin, self.lib, self.libexec, self.include = (
            stage / (prefix / options[key]).relative_to("/")
            for key in ("bindir", "libdir", "libexecdir", "includedir")
        )

    @property
    def env(self):
        env = {"PKG_CONFIG_LIBDIR": self.lib / "pkgconfig", "PKG_CONFIG_SYSROOT_DIR": self.stage}
        env |= {"PKG_CONFIG_ALLOW_SYSTEM_CFLAGS": "1", "PKG_CONFIG_ALLOW_SYSTEM_LIBS": "1"}
        return os.environ | env | {"CMAKE_PREFIX_PATH": self.bin.parent}

    def flags(self, package, *kinds):
        return shlex.split(run("pkg-config", *kinds, package, env=self.env))

    def link(self, language, source, package, program, *more):
        flags = [*self.flags(package, "--cflags", "--libs"), f"-Wl,-rpath,{self.lib}"]
        run(*LANGUAGES[language], *STRICT, source, "-o", program, *flags, *more)


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    if not shutil.which("meson") or not (BUILD / "meson-info").exists():
        pytest.skip("needs Meson")
    if Path(introspect("meson-info")["directories"]["build"]).resolve() != BUILD:
        pytest.skip("a build that was moved cannot be installed")
    options = {option["name"]: option["value"] for option in introspect("intro-buildoptions")}
    if options["b_sanitize"] not in ("none", []):
        pytest.skip("only a plain build links into a plain program")
    return Install(tmp_path_factory.mktemp("stage"), options)


@pytest.fixture(autouse=True)
def no_library_path(monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)


@pytest.mark.parametrize("language", LANGUAGES)
def test_the_example_links_and_runs_under_the_installed_cli(install, folder, language):
    install.link(language, ROOT / "examples/host.c", "muster", folder / "host")
    check_example(install, folder / "host")


def test_the_installed_cli_finds_its_workers_also_through_a_link(install, folder):
    linked = folder / "muster"
    linked.symlink_to(install.bin / "muster")
    assert "MUSTER_E_DIED" in muster("demo", "--host", program=linked, status=0).stdout
    done = muster("bench", "--only", "open", "--rounds", 1, program=linked, status=0)
    assert "open and close" in done.stdout


@pytest.mark.parametrize("name", ["nccl", "mpi"])
def test_an_installed_adapter_finds_its_library_and_needs_no_other(install, name):
    if not (BUILD / f"adapters/libmuster-{name}.so").exists():
        pytest.skip(f"built without {name}")
    adapter = install.libexec / f"muster/libmuster-{name}.so"
    loaded = run("ldd", "-r", adapter)
    if name == "mpi":  # It loads the library later, by its run path.
        (folders,) = re.findall(r"r(?:un)?path: \[(.*)\]", run("readelf", "-d", adapter))
        folders = folders.replace("$ORIGIN", str(adapter.parent)).split(":")
        assert install.lib.resolve() in [Path(folder).resolve() for folder in folders]
        assert "libmuster.so" not in loaded
    else:
        assert re.search(rf"libmuster\.so\.0 => {re.escape(str(install.stage))}", loaded)
    assert not re.search(r"libmpi|libnccl|not found|undefined", loaded)


@pytest.mark.parametrize("language", LANGUAGES)
def test_each_host_header_compiles_alone(install, language):
    headers = [*install.include.glob("*.h"), *install.include.glob("muster/*.h")]
    assert install.include / "muster.h" in headers
    for header in headers:
        if not is_for_devices(header) and header.name != "mpi.h":
            compiler = [*LANGUAGES[language], *STRICT, "-fsyntax-only", f"-I{install.include}", "-"]
            run(*compiler, input=f"#include <{header.relative_to(install.include)}>\n" * 2)


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_the_mpi_header_links_without_a_gpu_library(install, folder, language, mpi):
    source = folder / "early.c"
    source.write_text(
        "#include <muster/mpi.h>\n"
        "int main(void) {\n"
        "    muster_barrier *b;\n"
        "    return muster_mpi_open(MPI_COMM_WORLD, NULL, &b) != MUSTER_E_INVALID;\n"
        "}\n"
    )
    install.link(language, source, "muster", folder / "early", *Mpi(mpi).flags)
    run(folder / "early")


def is_for_devices(header):
    return re.search(r"\b(__device__|MUSTER_DEVICE|__HIPCC__)\b", header.read_text())


@pytest.mark.parametrize(
    ("vendor", "compiler"),
    [
        ("cuda", ["nvcc", "-x", "cu", "-c"]),
        ("hip", ["env", "HIP_PLATFORM=amd", "hipcc", "-x", "hip", "--offload-arch=gfx90a", "-c"]),
    ],
)
def test_a_vendors_library_links_and_its_headers_compile_alone(install, folder, vendor, compiler):
    if not (install.lib / f"libmuster-{vendor}.so").exists():
        pytest.skip(f"built without {vendor}")
    source = folder / "count.c"
    source.write_text(COUNT_CARDS)
    install.link("c", source, f"muster-{vendor}", folder / "count")
    run(folder / "count")

    headers = list(filter(is_for_devices, install.include.glob("muster/*.h")))
    assert install.include / "muster/device.h" in headers
    for header in headers:
        source.write_text(f"#include <muster/{header.name}>\n")
        run(
            *compiler,
            source,
            "-o",
            folder / "alone.o",
            *install.flags(f"muster-{vendor}", "--cflags"),
            env=os.environ | {"TMPDIR": folder},  # hipcc leaves folders behind.
        )


def test_the_cli_and_the_host_library_need_no_gpu_code(install):
    for program in (install.bin / "muster", install.lib / "libmuster.so"):
        needed = [line for line in run("readelf", "-d", program).splitlines() if "NEEDED" in line]
        assert needed
        assert not [line for line in needed if "cuda" in line or "hip" in line]


CMAKE_START = "cmake_minimum_required(VERSION 3.16)\nproject(job C)\nadd_executable(job job.c)\n"
CONSUMERS = {
    "meson": ("meson.build", "project('job', 'c')\n", ["meson", "setup", "out"]),
    "cmake": ("CMakeLists.txt", CMAKE_START, ["cmake", "-G", "Ninja", "-B", "out", "-S", "."]),
}


def configure_consumer(install, folder, tool, text):
    if not shutil.which(tool):
        pytest.skip(f"needs {tool}")
    name, start, command = CONSUMERS[tool]
    (folder / name).write_text(start + text)
    if not (folder / "job.c").exists():
        shutil.copy(ROOT / "examples/host.c", folder / "job.c")
    return subprocess.run(command, cwd=folder, env=install.env, capture_output=True, text=True)


def build_consumer(install, folder, tool, text):
    done = configure_consumer(install, folder, tool, text)
    assert done.returncode == 0, done.stdout + done.stderr
    run("ninja", "-C", folder / "out")
    return folder / "out/job"


def check_example(install, job):
    done = muster("run", "-n", 2, job, program=install.bin / "muster", status=0)
    assert done.stdout.count("generation 3 ") == 2


@pytest.mark.parametrize("tool", CONSUMERS)
def test_another_project_links_the_installed_library(install, folder, tool):
    (as_documented,) = snippets(tool)
    check_example(install, build_consumer(install, folder, tool, as_documented.text))


@pytest.mark.parametrize("vendor", ["cuda", "hip"])
def test_cmake_has_a_vendors_library_if_it_was_built(install, folder, vendor):
    text = 2 * f"find_package(muster REQUIRED {vendor})\n"
    text += f"target_link_libraries(job muster::{vendor})\n"
    if (install.lib / f"libmuster-{vendor}.so").exists():
        (folder / "job.c").write_text(COUNT_CARDS)
        run(build_consumer(install, folder, "cmake", text))
    else:
        assert f"no component {vendor}" in configure_consumer(install, folder, "cmake", text).stderr


@pytest.mark.parametrize(
    ("asked", "is_found"),
    [
        ("0.1", True),
        ("VERSION EXACT", True),
        ("0.1...VERSION", True),
        ("OPTIONAL_COMPONENTS opencl", True),
        ("99", False),
        ("0.1 EXACT", False),
        ("0.1...0.1.9", False),
        ("0.1...<VERSION", False),
        ("COMPONENTS opencl", False),
    ],
)
def test_cmake_checks_the_version_and_the_components(install, folder, asked, is_found):
    asked = asked.replace("VERSION", muster("--version").stdout.split()[1])
    done = configure_consumer(install, folder, "cmake", f"find_package(muster {asked} REQUIRED)")
    assert (done.returncode == 0) == is_found, done.stderr


@pytest.mark.parametrize("tool", ["pkg-config", "meson", "cmake"])
def test_a_program_with_the_static_library_needs_no_shared_one(install, folder, tool):
    if tool == "cmake":
        text = "find_package(muster REQUIRED)\ntarget_link_libraries(job muster::static)\n"
        job = build_consumer(install, folder, tool, text)
    elif tool == "meson":
        text = "executable('job', 'job.c', dependencies: dependency('muster', static: true))\n"
        job = build_consumer(install, folder, tool, text)
    else:
        job, flags = folder / "job", install.flags("muster", "--static", "--cflags", "--libs")
        run("cc", "-static", ROOT / "examples/host.c", "-o", job, *flags)
    assert "libmuster" not in run("readelf", "-d", job)
    check_example(install, job)


def test_the_static_library_takes_no_name_from_a_program(install):
    names = re.findall(
        r"(?m) \w (\S+)$", run("nm", "-g", "--defined-only", install.lib / "libmuster.a")
    )
    assert "muster_open" in names
    assert [name for name in names if not name.startswith("muster_")] == []


def test_a_gpu_library_refuses_a_static_library_of_another_release(install, folder):
    if not (install.lib / "libmuster-cuda.so").exists():
        pytest.skip("built without cuda")
    (folder / "old.c").write_text(
        "#include <muster/gpu.h>\n#include <stdio.h>\n"
        'const char *muster_version(void) { return "0.0.1"; }\n'
        "int main(void) {\n"
        "    muster_barrier *b;\n"
        "    return muster_gpu_open(0, 0, &b) == MUSTER_OK || puts(muster_last_error()) < 0;\n"
        "}\n"
    )
    install.link("c", folder / "old.c", "muster-cuda", folder / "old")
    assert "has libmuster 0.0.1 built in" in run(folder / "old")


def test_a_clone_builds_debian_packages_of_which_one_starts_a_service(install, folder):
    if not all(map(shutil.which, ["dh", "git", "lintian"])):
        pytest.skip("needs debhelper, git and lintian")
    clone, files = folder / "clone", folder / "files"
    if subprocess.run(["git", "clone", "-q", "--depth=1", ROOT.as_uri(), clone]).returncode:
        pytest.skip("this is no git checkout")
    env = {"MESON_OPTIONS": "-Dcuda=disabled -Dhip=disabled"}
    env |= {"DEB_BUILD_OPTIONS": "noautodbgsym"}
    run("dpkg-buildpackage", "-b", "--no-sign", cwd=clone, env=os.environ | env)
    shutil.rmtree(clone)
    packages = {path.name.split("_")[0]: path for path in folder.glob("*.deb")}
    assert set(packages) == {"muster", "libmuster0", "libmuster-dev"}
    run("lintian", "--fail-on", "error,warning", *packages.values())

    version = muster("--version").stdout.split()[1]
    for name, package in packages.items():
        run("dpkg-deb", "--extract", package, files)
        assert run("dpkg-deb", "--field", package, "Version").strip() == version
        assert ("postinst" in run("dpkg-deb", "--info", package)) == (name == "muster")
        needs = run("dpkg-deb", "--field", package, "Depends", "Recommends")
        assert not re.search(r"mpi|\bmuster\b", needs)
    assert "MUSTER_E_DIED" in muster("demo", program=files / "usr/bin/muster", status=0).stdout
    names = {path.name for path in files.rglob("*")}
    assert {"musterd.socket", "musterd.yaml", "alerts.yaml", "muster.1.gz", "muster.pc"} <= names
    assert {"libmuster-nccl.so", "libmuster-mpi.so", "collectives.h"} <= names
    assert {"mpi.h", "musterConfig.cmake"} <= names
