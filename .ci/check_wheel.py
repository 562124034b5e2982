"""Checks that a wheel holds the package `damacy`, all of it, and nothing else.

Usage: check_wheel.py WHEEL SOURCE, where SOURCE is the clean tree that it was built from.
"""

import os
import platform
import sys
import zipfile
from pathlib import Path, PurePath

REQUIRED = ("damacy/agent/*.py", "damacy/plugins/*.py", "*.cu", "*.abi3.so")


def main(wheel: str, source: str) -> None:
    with zipfile.ZipFile(wheel) as archive:
        packed = {PurePath(name) for name in archive.namelist() if ".dist-info/" not in name}
    expected = {
        Path(folder, name).relative_to(source)
        for folder, _, names in os.walk(Path(source, "damacy"), followlinks=True)
        for name in names
        if not name.endswith((".pyc", ".pxd")) and Path(folder).name != "compiled"
    }
    expected |= {path.with_suffix(".abi3.so") for path in expected if path.name == "compiled.pyi"}
    if platform.machine() == "x86_64":
        expected.add(Path("damacy/devices/cpu/compiled_avx2.abi3.so"))
    faults = [
        *(f"has {path}, which is no part of the package" for path in sorted(packed - expected)),
        *(f"lacks {path}" for path in sorted(expected - packed)),
        *(f"has no {each}" for each in REQUIRED if not any(path.match(each) for path in packed)),
    ]
    if faults:
        sys.exit("\n".join(f"The wheel {fault}" for fault in faults))
    print(f"The wheel holds the {len(packed)} files of the package damacy, and no others.")


if __name__ == "__main__":
    main(*sys.argv[1:])
