"""Imports every module of damacy, to show that none lacks a file or a dependency."""

import importlib
import pkgutil

import damacy

for module in pkgutil.walk_packages(damacy.__path__, "damacy."):
    importlib.import_module(module.name)
