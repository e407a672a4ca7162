"""Blank a shared library's code for GPUs other than Hopper, so that it packs small.

python prune.py LIBRARY
"""

import struct
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

HOPPER, PTX, MACHINE_CODE = 90, 1, 2
FATBIN_MAGIC = 0xBA55ED50


class Entry(NamedTuple):
    kind: int
    architecture: int
    start: int
    size: int


def fatbin_section(library: Path) -> range:
    sections = subprocess.check_output(["readelf", "-SW", library], text=True).splitlines()
    row = next(each for each in sections if " .nv_fatbin " in each)
    offset, size = (int(each, 16) for each in row.split("PROGBITS")[1].split()[1:3])
    return range(offset, offset + size)


def entries(data: bytearray, at: int, end: int) -> list[Entry]:
    found = []
    while at < end:
        kind, _, header, size = struct.unpack_from("<HHIQ", data, at)
        (architecture,) = struct.unpack_from("<I", data, at + 28)
        found.append(Entry(kind, architecture, at + header, size))
        at += header + size
    return found


def needless(fatbin: list[Entry]) -> list[Entry]:
    """Hopper needs its own machine code, or else PTX that it can compile."""
    kept = [each for each in fatbin if (each.kind, each.architecture) == (MACHINE_CODE, HOPPER)]
    kept = kept or [each for each in fatbin if each.kind == PTX and each.architecture <= HOPPER]
    return [each for each in fatbin if each not in kept]


def prune(library: Path) -> None:
    data, section = bytearray(library.read_bytes()), fatbin_section(library)
    at = section.start
    while at < section.stop:
        magic, _, header, size = struct.unpack_from("<IHHQ", data, at)
        if magic != FATBIN_MAGIC:  # padding
            at += 8
            continue
        for each in needless(entries(data, at + header, at + header + size)):
            data[each.start : each.start + each.size] = bytes(each.size)
        at += header + size
    library.write_bytes(data)


if __name__ == "__main__":
    prune(Path(sys.argv[1]))
