#!/usr/bin/env python3
"""Puts the package together in one folder that works wherever it is moved.

Usage: bundle.py OUT DEPFILE PATCHELF SOURCE_ROOT EXTENSION PROGRAM_OR_LIBRARY...
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

# The libraries that the package brings. The C library and the GPU vendors' come from the machine.
CARRIED = ("libhiredis.", "libjansson.", "libprotobuf-c.", "libuv.", "libyaml-")


def output(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def carried_libraries(binary: Path) -> dict[str, Path]:
    found = re.findall(r"(\S+) => (/.*) \(0x", output("ldd", binary))
    return {name: Path(path) for name, path in found if name.startswith(CARRIED)}


def copy_notice(library: Path, folder: Path) -> None:
    """The carried libraries' licences ask that their notices go along."""
    stem = library.name.split(".")[0].split("-")[0]
    places = [f"doc/{stem}*/copyright", f"licenses/*{stem.removeprefix('lib')}*/*"]
    notices = [notice for place in places for notice in sorted(Path("/usr/share").glob(place))]
    if notices:
        shutil.copyfile(notices[0], folder / f"{library.name.split('.')[0]}.txt")
    else:
        print(f"bundle: found no licence of {library}; add it before passing the wheel on")


def copy_binary(patchelf: str, source: Path, target: Path, way_to_lib: str) -> None:
    shutil.copyfile(source, target)
    target.chmod(0o755)
    if shutil.which("strip"):
        output("strip", "--strip-debug", target)
    output(patchelf, "--set-rpath", f"$ORIGIN/{way_to_lib}", target)


def bundle(out: Path, patchelf: str, root: Path, extension: Path, binaries: list[Path]) -> None:
    shutil.rmtree(out, ignore_errors=True)
    shutil.copytree(root / "python/muster", out, ignore=shutil.ignore_patterns("__pycache__"))
    unwanted = shutil.ignore_patterns("__pycache__", "meson.build")
    shutil.copytree(root / "adapters/python", out / "adapters/python", ignore=unwanted)
    for part in ("proto", "client", "gpu"):
        shutil.copytree(root / part / "include", out / "include", dirs_exist_ok=True)
    for folder in ("bin", "lib", "licenses"):
        (out / folder).mkdir()

    copy_binary(patchelf, extension, out / extension.name, "lib")
    libraries = carried_libraries(extension)
    for binary in binaries:
        libraries |= carried_libraries(binary)
        if binary.parent.name == "adapters":  # `muster exec` finds them where a build has them.
            copy_binary(patchelf, binary, out / "adapters" / binary.name, "../lib")
        elif ".so" in binary.suffixes:
            name = output(patchelf, "--print-soname", binary)
            copy_binary(patchelf, binary, out / "lib" / name, ".")
        else:
            copy_binary(patchelf, binary, out / "bin" / binary.name, "../lib")
    for name, library in libraries.items():
        shutil.copyfile(library, out / "lib" / name)
        copy_notice(library, out / "licenses")


if __name__ == "__main__":
    out, depfile, patchelf, root, extension, *binaries = sys.argv[1:]
    bundle(Path(out), patchelf, Path(root), Path(extension), [Path(each) for each in binaries])
    # The depfile lists the folders too, so that a new file in one causes a rebuild.
    folders = ["python/muster", "adapters/python", "proto/include", "client/include", "gpu/include"]
    copied = [p for f in folders for p in [Path(root, f), *Path(root, f).rglob("*")]]
    names = [str(p).replace(" ", r"\ ") for p in copied if "__pycache__" not in p.parts]
    Path(depfile).write_text(f"{out}: {' '.join(names)}\n")
