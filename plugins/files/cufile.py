"""Reads cuFile's own settings."""

from __future__ import annotations

import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

_LOG_VARIABLE = "CUFILE_LOGFILE_PATH"
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)


def config_path() -> Path:
    return Path(os.environ.get("CUFILE_ENV_PATH_JSON") or "/etc/cufile.json")


def read_config() -> dict[str, Any]:
    """JSON with comments. Raises OSError or ValueError."""
    text = config_path().read_text("utf-8-sig", errors="replace")
    config = json.loads(_STRING_OR_COMMENT.sub(lambda found: found[1] or "", text))
    if not isinstance(config, dict):
        raise ValueError("it is not a JSON object")
    return config


def setting(section: str, name: str) -> object:
    """None if it is left to cuFile."""
    try:
        return read_config()[section][name]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def keep_log_out_of_working_folder() -> None:
    """That is where cuFile writes, unless it is told a place."""
    if not os.environ.get(_LOG_VARIABLE) and not setting("logging", "dir"):
        os.environ[_LOG_VARIABLE] = str(Path(tempfile.gettempdir(), f"cufile-{os.getuid()}.log"))


def log_place() -> str:
    return os.environ.get(_LOG_VARIABLE) or f"cuFile's log in {setting('logging', 'dir')}"
