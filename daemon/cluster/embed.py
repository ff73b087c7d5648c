"""Turns the store's scripts into C arrays: embed.py OUTPUT SCRIPT..."""

import sys
from pathlib import Path

arrays = [
    f"static const unsigned char {path.stem}_lua[] = {{ {str(list(path.read_bytes()))[1:-1]}, 0 }};"
    for path in map(Path, sys.argv[2:])
]
Path(sys.argv[1]).write_text("\n".join(arrays) + "\n")
