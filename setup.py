"""Builds each folder named `compiled` into one extension module of that name, with Cython.

In a checkout, `python setup.py build_ext --inplace` builds those that have changed.
pyproject.toml says all else about the package.
"""

import ast
import contextlib
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import zlib
from collections.abc import Iterator
from enum import IntEnum
from graphlib import TopologicalSorter
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Slowest first.
PACKAGES = [
    *("plan", "devices.cpu", "plugins", "agent.group", "agent"),
    *("devices.cuda", "training", "devices"),
]
DIRECTIVES = {
    "language_level": 3,
    "infer_types": True,  # `total = 0` is a 64-bit integer
    "cdivision": False,  # `//` and `%` round down, as in Python
    "boundscheck": False,
    "wraparound": False,
    "initializedcheck": False,
    "legacy_implicit_noexcept": True,  # a `cfunc` raises nothing, unless it has `exceptval`
    "binding": False,
    "auto_pickle": False,
}
# Integers wrap around, and floats are rounded after each operation, as on the GPU.
FLAGS = ["-O2", "-g0", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-trapping-math"]
STAMP = Path("build/compiled.json")  # for damacy/fresh_build.py
CIMPORT = re.compile(r"^from cython\.cimports\.(damacy[\w.]+) import", re.MULTILINE)
SIBLING = re.compile(r"from \.(\w+) import")
NO_COMPILER = """\
Building damacy from source needs a C compiler and Python's headers, but {problem}.
Install a wheel of damacy, or else these:
  Debian, Ubuntu:  apt install gcc python3-dev
  Fedora, RHEL:    dnf install gcc python3-devel
  conda:           conda install -c conda-forge c-compiler"""


class Fields(dict[str, str]):
    """The C type of each field of a struct."""


class Compiled(Extension):
    def __init__(self, package: str, name: str = "compiled", flags: tuple[str, ...] = ()) -> None:
        self.folder = Path("damacy", *package.split("."), "compiled")
        super().__init__(
            f"damacy.{package}.{name}",
            sources=[],
            include_dirs=[str(self.folder)],
            define_macros=[("Py_LIMITED_API", "0x030B0000"), ("_GNU_SOURCE", "1")],
            extra_compile_args=[*FLAGS, *["-O3"] * (package == "devices.cpu"), *flags],
            libraries=["m", "pthread"],
            py_limited_api=True,
        )

    def files(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("[!.]*") if path.is_file())

    def parts(self) -> list[Path]:
        """Its Python files, each after those that it uses. Compiled, they share all their names."""
        uses = {path.stem: SIBLING.findall(path.read_text()) for path in self.files()}
        paths = (self.folder / f"{name}.py" for name in TopologicalSorter(uses).static_order())
        return [path.resolve() for path in paths if path.exists()]

    def cimported(self) -> list[Path]:
        """For each module that it cimports: a .pxd file, or else the Python source."""
        names = {name for path in self.files() for name in CIMPORT.findall(path.read_text())}
        paths = [Path(*name.split(".")).with_suffix(".pxd") for name in sorted(names)]
        return [path if path.exists() else path.with_suffix(".py") for path in paths]


def declarations(path: Path) -> str:
    """A Python module's integers, enums, records and tuples of integers, declared for Cython.

    So each is defined once. The module is not imported, since a build lacks its dependencies.
    """
    if path.suffix == ".pxd":
        return path.read_text()

    def record(*names: str, floats: tuple[str, ...] = ()) -> Fields:
        return Fields({name: "double" if name in floats else "int64_t" for name in names})

    known, lines = {"IntEnum": IntEnum, "record": record}, ["from libc.stdint cimport int64_t"]
    for node in ast.parse(path.read_text()).body:
        bases = [ast.unparse(base) for base in getattr(node, "bases", [])]
        if bases == ["NamedTuple"]:
            fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
            if all(ast.unparse(each.annotation) in ("int", "bool") for each in fields):
                lines += struct(node.name, record(*(each.target.id for each in fields)))
        elif bases == ["IntEnum"] or isinstance(node, ast.Assign):
            if bases:
                node.body = [each for each in node.body if isinstance(each, ast.Assign)]
            with contextlib.suppress(NameError):  # it is made of what other modules define
                exec(ast.unparse(node), known)

    for name, value in known.items():
        if name.startswith("_"):
            continue
        if isinstance(value, int):
            lines.append(f'cdef extern from *:\n    int64_t {name} "((int64_t){value}LL)"')
        elif isinstance(value, Fields):
            lines += struct(name.title().replace("_", ""), value)
        elif isinstance(value, type) and value is not IntEnum:
            members, numbers = f"{name}Members", ", ".join(str(int(each)) for each in value)
            lines += struct(f'{members} "{members}"', record(*value.__members__))
            constant = f"((struct {members}){{{numbers}}})"
            lines.append(f'cdef extern from *:\n    {members} {name} "{constant}"')
    return "\n".join(lines) + "\n"


def struct(name: str, fields: Fields) -> Iterator[str]:
    yield f"cdef struct {name}:"
    yield from (f"    {kind} {field}" for field, kind in fields.items())


class Build(build_ext):
    def run(self) -> None:
        self.parallel = self.parallel or min(len(os.sched_getaffinity(0)), len(self.extensions))
        sources = {Path("setup.py")}
        for module in self.extensions:
            sources |= {*module.files(), *module.cimported()}
        checksums = {str(path): zlib.crc32(path.read_bytes()) for path in sorted(sources)}
        super().run()
        if self.inplace:
            for path in (Path(self.get_ext_fullpath(each.name)) for each in self.extensions):
                checksums[os.path.relpath(path)] = zlib.crc32(path.read_bytes())
            STAMP.parent.mkdir(exist_ok=True)
            STAMP.write_text(json.dumps(checksums, indent=1))

    def build_extension(self, module: Compiled) -> None:
        declared = {path.with_suffix(".pxd"): declarations(path) for path in module.cimported()}
        sources = [path.read_text() for path in (Path("setup.py"), *module.files())]
        inputs = repr([sources, declared, platform.machine()])
        mark = f"Built from sources {hashlib.sha256(inputs.encode()).hexdigest()}"
        target = Path(self.get_ext_fullpath(module.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        for earlier in target, Path(self.get_ext_filename(module.name)):
            if earlier.exists() and mark.encode() in earlier.read_bytes():
                self.copy_file(str(earlier), str(target))
                return
        target.unlink(missing_ok=True)  # so that file times decide nothing

        self.check_compiler()
        work = Path(self.build_temp, module.name)
        joined = "\n".join(
            [f'"""{mark}"""', *(f"include {str(path)!r}" for path in module.parts())]
        )
        for path, text in {**declared, Path("module.pyx"): joined + "\n"}.items():
            (work / path).parent.mkdir(parents=True, exist_ok=True)
            (work / path).write_text(text)
        directives = ",".join(f"{name}={value}" for name, value in DIRECTIVES.items())
        cython = [sys.executable, "-m", "cython", "--module-name", module.name, "-X", directives]
        result = subprocess.run([*cython, "module.pyx"], cwd=work, capture_output=True, text=True)
        for line in result.stderr.splitlines():
            if "Implicit noexcept" not in line:  # it would say so of each `cfunc`
                print(line, file=sys.stderr)
        if result.returncode:
            sys.exit(f"Cython could not compile {module.folder}")
        module.sources = [str(work / "module.c")]
        super().build_extension(module)

    def copy_file(self, source: str, target: str, **options: object) -> None:
        """By a rename, since a running program may have the old file mapped."""
        os.replace(shutil.copy(source, f"{target}.new"), target)

    def check_compiler(self) -> None:
        compiler, headers = self.compiler.compiler_so[0], sysconfig.get_path("include")
        if not shutil.which(compiler):
            sys.exit(NO_COMPILER.format(problem=f"there is no {compiler}"))
        if not Path(headers, "Python.h").exists():
            sys.exit(NO_COMPILER.format(problem=f"there is no Python.h in {headers}"))


modules = [Compiled(package) for package in PACKAGES]
if platform.machine() == "x86_64":  # a wheel must run on any, so devices/cpu/device.py chooses
    modules.insert(1, Compiled("devices.cpu", "compiled_avx2", ("-mavx2",)))
setup(
    ext_modules=modules,
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
