"""Imports every module of damacy, to show that none lacks a file or a dependency."""

import importlib
import pkgutil

import damacy

NEED_AN_EXTRA = {"damacy.training.preview.figure"}

for module in pkgutil.walk_packages(damacy.__path__, "damacy."):
    if module.name not in NEED_AN_EXTRA:
        importlib.import_module(module.name)
