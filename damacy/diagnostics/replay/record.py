"""Makes the record of a failed batch, and writes it. docs/troubleshooting.md has the format.

Nothing here runs before a batch fails, and nothing here may hide that failure.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import platform
import shlex
import tempfile
import time
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from damacy.agent import AgentError, Blob
from damacy.config import Config, wants_gds
from damacy.diagnostics.log import log
from damacy.diagnostics.replay.secrets import public_options, scrubbed, without_secrets
from damacy.dtype import Dtype
from damacy.errors import DamacyError, printable, raised_again
from damacy.plan.request import BatchRequest
from damacy.plan.tables import Adjust, Chunks, Crops
from damacy.version import __version__, installed

FORMAT, VERSION = "damacy-replay", 3
FOLDER_VARIABLE = "DAMACY_REPLAY_DIR"
MAX_CROPS, MAX_CHUNKS = 4096, 512

# A reader of an earlier version would skip these keys of a crop, and replay another batch.
_SINCE_VERSION = {"more_missing": 2, "other_sign": 2, "clip": 3}
_PACKAGES = (
    *("numpy", "numcodecs", "zarr", "obstore", "torch", "nixl-cu12", "nixl-cu13"),
    *("cupy-cuda12x", "cupy-cuda13x", "nvidia-libnvcomp-cu12", "nvidia-libnvcomp-cu13"),
)


class PlannedChunks(NamedTuple):
    """The chunks of a failed batch, with the files and arrays that their rows refer to."""

    chunks: Chunks
    blobs: Sequence[Blob]
    array_uris: Sequence[str]


def with_record(
    config: Config,
    device: int | str,
    array_uri: Callable[[str], str],
    error: DamacyError,
    request: BatchRequest,
    batch: PlannedChunks | None,
) -> DamacyError:
    """Copy the error, and give the copy its batch's record: one error may end several batches."""
    copy = raised_again(error, error.what).with_traceback(error.__traceback__)
    try:
        copy.record = _record(error, config, device, array_uri, request, batch)
    except Exception as problem:
        log.warning("the failed batch could not be recorded: %s", type(problem).__name__)
    return copy


def keep_record(error: DamacyError, config: Config, **batch: object) -> None:
    """Write the record of an error that is about to reach the user, if a folder is set.

    `batch` says which batch of theirs it was.
    """
    if error.record is None:
        return
    error.record["batch"] |= batch
    folder = config.replay_dir or os.environ.get(FOLDER_VARIABLE)
    if not folder:
        return
    try:
        path = _write(error.record, os.path.abspath(os.path.expanduser(folder)))
        remark = f"To read this batch again: damacy replay {shlex.quote(path)}"
    except OSError as problem:
        remark = f"The batch's record could not be written to {folder}: {problem.strerror}"
    error.args = (f"{error}\n{printable(remark)}",)


@functools.cache
def versions() -> dict[str, str]:
    found = {"damacy": __version__, "python": platform.python_version(), **installed(*_PACKAGES)}
    with contextlib.suppress(OSError), open("/sys/module/nvidia/version") as driver:
        found["driver"] = driver.read().strip()
    return found


def _record(
    error: DamacyError,
    config: Config,
    device: int | str,
    array_uri: Callable[[str], str],
    request: BatchRequest,
    batch: PlannedChunks | None,
) -> dict[str, Any]:
    message, crops = str(error), request.crops
    uris = [_resolved(array_uri, uri) for uri in request.uris]
    rows = _rows_to_keep(crops.array, uris, message, MAX_CROPS)
    kept = dict.fromkeys(crops.array[rows].tolist())
    numbers = {array: number for number, array in enumerate(kept)}
    chunks = _chunks(batch, message) if batch else []
    listed = [{"array": numbers[crops.array[row]]} | _crop(crops, row) for row in rows]
    return {
        "format": FORMAT,
        "version": max(_SINCE_VERSION.get(key, 1) for crop in listed for key in crop),
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "error": {
            "type": type(error).__name__,
            "message": scrubbed(message, request.uris, config.storage_options or {}),
        },
        "versions": dict(versions()),
        "device": device,
        "config": _settings(config),
        "batch": {
            "shape": list(request.shape),
            "nbytes": int(request.nbytes),
            "mixed_ranks": request.mixed_ranks,
            "crops": len(crops.array),
            "chunks": len(batch.chunks) if batch else None,
        },
        "arrays": [without_secrets(uris[array]) for array in kept],
        "crops": listed,
        "chunks": chunks,
    }


def _resolved(array_uri: Callable[[str], str], uri: str) -> str:
    try:
        return array_uri(uri)
    except (AgentError, OSError):
        return uri


def _rows_to_keep(owners: Any, uris: Sequence[str], message: str, limit: int) -> list[int]:
    """Choose up to `limit` rows, first those whose array or file the error names."""
    if len(owners) <= limit:
        return list(range(len(owners)))
    unnamed = np.array([not any(uri + end in f"{message} " for end in "/:,; ") for uri in uris])
    return sorted(np.argsort(unnamed[owners], kind="stable")[:limit].tolist())


def _crop(crops: Crops, row: int) -> dict[str, Any]:
    sides = zip(crops.start[row].tolist(), crops.extent[row].tolist(), strict=True)
    crop = {
        "box": [[start, start + extent] for start, extent in sides],
        "dtype": Dtype(crops.dtype[row]).name.lower(),
        "target": int(crops.target[row]),
        "stride": crops.stride[row].tolist(),
    }
    if len(crops.taken) and (crops.taken[row] != crops.extent[row]).any():
        crop |= {"step": crops.step[row].tolist(), "taken": crops.taken[row].tolist()}
    if len(crops.adjustment):
        adjust, _, _, _, substitute, *_ = crops.adjustment[row].tolist()
        if adjust == Adjust.CONSTANT:
            crop["constant_bits"] = substitute
        elif adjust != Adjust.CAST:  # as text, since JSON has no NaN
            numbers = crops.adjustment[row].view(np.float64).tolist()
            _, scale, offset, missing, _, low, high, *more = map(repr, numbers)
            crop |= {"scale": scale, "offset": offset, "missing": missing}
            crop["substitute_bits"] = substitute
            if more := [each for each in more if each != "nan"]:
                crop["more_missing"] = more
            if adjust == Adjust.SCALE_OTHER_SIGN:
                crop["other_sign"] = True
            if (low, high) != ("-inf", "inf"):
                crop["clip"] = [low, high]
    return crop


def _chunks(batch: PlannedChunks, message: str) -> list[dict[str, Any]]:
    chunks, blobs = batch.chunks, batch.blobs
    rows = _rows_to_keep(chunks["file"], [blob.uri for blob in blobs], message, MAX_CHUNKS)
    listed = []
    for array, file, offset, nbytes in chunks[["array", "file", "offset", "nbytes"]][rows].tolist():
        uri = batch.array_uris[array]
        listed.append(
            {
                "array": without_secrets(uri),
                "key": blobs[file].uri.removeprefix(f"{uri}/"),
                "file_bytes": blobs[file].size,
                "range": [offset, offset + nbytes] if nbytes >= 0 else None,
            }
        )
    return listed


def _settings(config: Config) -> dict[str, Any]:
    """List the settings that are plain values, so that no new kind brings a secret along."""
    settings: dict[str, Any] = {"sample_shape": list(config.sample_shape)}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if isinstance(value, Enum):
            settings[field.name] = value.name.lower()
        elif isinstance(value, int | str) or (isinstance(value, float) and np.isfinite(value)):
            settings[field.name] = json.loads(json.dumps(value))
    settings.pop("replay_dir", None)
    if wants_gds(config.enable_gds):
        settings["enable_gds"] = True
    return settings | {"storage_options": public_options(config.storage_options or {})}


def _write(record: dict[str, Any], folder: str) -> str:
    """Write the record under a name of its own, since all ranks of a job may fail at once."""
    os.makedirs(folder, exist_ok=True)
    prefix = f"damacy-{record['time'].replace(':', '').replace('-', '')}-"
    descriptor, path = tempfile.mkstemp(".json", prefix, folder)
    try:
        with open(descriptor, "w") as file:
            file.write(_as_text(record))
    except OSError:
        os.unlink(path)
        raise
    return path


def _as_text(record: dict[str, Any]) -> str:
    """Format the record as JSON, with a line for each crop and chunk."""

    def lines(value: object) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(f"  {json.dumps(each)}" for each in value) + "\n ]"
        return json.dumps(value)

    return (
        "{\n" + ",\n".join(f' "{name}": {lines(each)}' for name, each in record.items()) + "\n}\n"
    )
