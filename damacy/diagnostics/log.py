"""The logger "damacy", and the C library's way of setting its level."""

from __future__ import annotations

import logging

LOG_TRACE, LOG_DEBUG, LOG_INFO, LOG_WARN, LOG_ERROR, LOG_FATAL = range(6)
_PYTHON_LEVELS = (5, logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)

log = logging.getLogger("damacy")


class _Stderr(logging.Handler):
    """Writes to stderr, unless the program has log handlers of its own."""

    quiet = False

    def emit(self, record: logging.LogRecord) -> None:
        has_others = logging.root.handlers or len(log.handlers) > 1
        if logging.lastResort and not (self.quiet or has_others):
            logging.lastResort.emit(record)


_stderr = _Stderr()
log.addHandler(_stderr)


def set_log_level(level: int) -> None:
    """Set the least level that the logger "damacy" reports.

    Args:
        level: LOG_TRACE, LOG_DEBUG, LOG_INFO, LOG_WARN, LOG_ERROR or LOG_FATAL.

    Raises:
        ValueError: It is none of these.
    """
    if level not in range(len(_PYTHON_LEVELS)):
        raise ValueError(f"level must be LOG_TRACE (0) to LOG_FATAL (5), not {level!r}")
    log.setLevel(_PYTHON_LEVELS[int(level)])


def set_log_quiet(quiet: bool) -> None:
    """Stop or resume writing to stderr. The program's own log handlers still get records.

    Args:
        quiet: True to stop, False to resume.
    """
    _stderr.quiet = bool(quiet)
