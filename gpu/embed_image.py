#!/usr/bin/env python3
"""Writes a file's bytes as the C array kernels_image: embed_image.py IMAGE OUTPUT."""

import sys
from pathlib import Path

ROW = 64


def main(image: Path, output: Path) -> None:
    data = image.read_bytes()
    rows = (data[at : at + ROW] for at in range(0, len(data), ROW))
    text = "\n".join('"' + "".join(f"\\{byte:o}" for byte in row) + '"' for row in rows)
    output.write_text(f"_Alignas(4096) const char kernels_image[] =\n{text};\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
