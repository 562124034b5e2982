"""Installs damacy into the environment of the Python that runs this script.

A plain `pip install` takes gigabytes: the `nixl` package pulls both of its CUDA variants, and they
declare torch, which they work without. This installs the one variant that suits the machine.
"""

import argparse
import ctypes
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CUDA_13_OLDEST_GPU = (7, 5)
COMPUTE_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{MAJOR,MINOR}


def gpu_extra() -> str | None:
    """The extra for the newest CUDA that both the driver and the first GPU support."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    gpu, version, major, minor = (ctypes.c_int() for _ in range(4))
    if cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(gpu), 0):
        return None
    cuda.cuDriverGetVersion(ctypes.byref(version))
    for value, attribute in zip((major, minor), COMPUTE_CAPABILITY_ATTRIBUTES, strict=True):
        cuda.cuDeviceGetAttribute(ctypes.byref(value), attribute, gpu)
    if version.value >= 13000 and (major.value, minor.value) >= CUDA_13_OLDEST_GPU:
        return "cu13"
    if version.value >= 12000:
        return "cu12"
    print("The NVIDIA driver is older than CUDA 12: installing for the CPU only.")
    return None


def pip_install(*arguments: str) -> None:
    print("pip install", *arguments, flush=True)
    # The only conflicts to warn of would be the dependencies that are left out on purpose.
    options = ["--quiet", "--no-warn-conflicts", "--disable-pip-version-check"]
    if status := subprocess.call([sys.executable, "-m", "pip", "install", *options, *arguments]):
        sys.exit(status)


def main() -> None:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    extras = project["optional-dependencies"]
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--wheel", help="install this wheel, and not the checkout")
    choice.add_argument("--extra", choices=extras, help="add this extra to an installation")
    arguments = parser.parse_args()
    if arguments.extra:
        pip_install(*extras[arguments.extra])
        return

    gpu = gpu_extra()
    (nixl,) = (each for each in project["dependencies"] if re.match(r"nixl(?![\w-])", each))
    others = [each for each in project["dependencies"] if each != nixl]
    pip_install(*others, *(extras[gpu] if gpu else []))
    pip_install("--no-deps", nixl.replace("nixl", f"nixl-{gpu or 'cu12'}", 1))
    if arguments.wheel:
        pip_install("--no-deps", arguments.wheel)
    else:
        pip_install(*settings["build-system"]["requires"])  # a checkout builds again after an edit
        pip_install("--no-deps", "--no-build-isolation", "--editable", str(ROOT))


if __name__ == "__main__":
    main()
