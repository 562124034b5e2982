"""Imports every module of damacy, to show that none lacks a file or a dependency."""

import importlib
import pkgutil

import damacy

LEFT_OUT = {"damacy.__main__", "benchmarks.training"}  # one runs, and one needs torch

for module in pkgutil.walk_packages(damacy.__path__, "damacy."):
    if module.name not in LEFT_OUT:
        importlib.import_module(module.name)
