"""damacy replay: read a batch that failed again, and say where the fault lies."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import psutil
import typer

from damacy.agent.uris import scheme_of
from damacy.cli.options import DeviceChoice, parse_device
from damacy.cli.replay.rerun import NoReference, Rerun
from damacy.cli.storage import StorageOption, parse_storage_options, read_json
from damacy.cli.terminal import CommandError, bytes_text, counted, print_line, spinner
from damacy.devices.cuda import context
from damacy.diagnostics.replay.reading import Record, parse_record
from damacy.diagnostics.replay.record import FOLDER_VARIABLE, versions
from damacy.diagnostics.replay.secrets import ADDRESS_OPTIONS, HARMLESS_OPTIONS
from damacy.errors import DamacyError
from damacy.plugins.objects.options import StorageOptions
from damacy.store.connection import open_requests

_MAX_RECORD_BYTES = 64 << 20
_MAX_LINES, _MAX_LINE_LENGTH = 20, 2000
_COPIES_OF_A_BATCH = 4
_REPORT = "please report it, with the record"


def replay(
    file: Annotated[
        str, typer.Argument(help=f"A record, from the folder in {FOLDER_VARIABLE} or replay_dir.")
    ],
    device: Annotated[
        str,
        typer.Option(
            metavar="auto|cpu|INDEX",
            help="The GPU that reads the batch after the CPU; auto is the first, if there is one.",
        ),
    ] = "auto",
    storage_options: StorageOption = None,
) -> None:
    """Read a batch that failed again, compare it with zarr-python, and name the bad chunk.

    Exits with 0 if the fault does not recur, and else with 1.
    """
    choice, options = parse_device(device), parse_storage_options(storage_options)
    record = _load(file)
    if storage_options is None:
        options = _recorded_options(record)
    _describe(record)
    with open_requests(options) as requests:
        fault = _find_fault(record, Rerun(record, requests, options), choice)
    _row("Verdict", [fault or "the fault does not recur here: it has passed, or has been repaired"])
    if fault:
        raise typer.Exit(1)


def _load(file: str) -> Record:
    try:
        record = parse_record(read_json(file, _MAX_RECORD_BYTES))
    except IsADirectoryError:
        raise CommandError(f"{file} is a folder; name one of the records in it") from None
    except OSError as error:
        raise CommandError(f"cannot read {file!r}: {error.strerror}") from None
    except ValueError as error:
        problem = f"it is not JSON ({error})" if isinstance(error, json.JSONDecodeError) else error
        raise CommandError(f"{file} is not a record that can be replayed: {problem}") from None
    if _COPIES_OF_A_BATCH * record.nbytes > psutil.virtual_memory().total:
        raise CommandError(f"this machine has too little memory for {bytes_text(record.nbytes)}")
    if record.crops_overlap():
        raise CommandError(
            f"{file} is not a record that can be replayed: its crops overlap in the batch;"
            " if you change a box or a target, make room for it with the targets and strides"
        )
    return record


def _recorded_options(record: Record) -> Mapping[str, Any]:
    """A record may be anyone's, and so never chooses the server that is sent credentials."""
    recorded = record.storage_options
    for uri in (each for each in record.arrays if scheme_of(each).startswith("abfs")):
        from damacy.plugins.objects.azure import names_other_server  # loads obstore

        if names_other_server(uri):
            raise CommandError(
                f"{uri} is not on Azure, and a record is not trusted with where credentials go;"
                " if the server is yours, give the run's options with --storage-options"
            )

    def usable(options: Mapping[str, Any]) -> dict[str, Any]:
        for name in sorted(ADDRESS_OPTIONS & options.keys()):
            raise CommandError(
                f"the run had {name}={options[name]} in its storage_options, and a record is not"
                " trusted with where credentials go; give the run's options with --storage-options"
            )
        return {name: options[name] for name in HARMLESS_OPTIONS & options.keys()}

    stores = {k: usable(v) for k, v in recorded.items() if "://" in k and isinstance(v, Mapping)}
    try:
        return StorageOptions(usable(recorded) | stores)
    except ValueError as error:
        raise CommandError(f"in the record, {error}") from None


def _describe(record: Record) -> None:
    device = "the CPU" if record.device == "cpu" else f"GPU {record.device}"
    _row("Record", [f"{record.error_type} on {device}, at {record.time}", record.message])
    batch, crops = record.batch, len(record.crops)
    parts = [f"{name} {batch[name]}" for name in ("number", "epoch", "position") if name in batch]
    parts.append(f"{counted(crops, 'crop')} of {counted(len(record.arrays), 'array')}")
    if crops < batch["crops"]:
        parts.append(f"which is all that the record keeps of {batch['crops']:,} crops")
    _row("Batch", [", ".join(parts)])
    now = versions()
    changed = [(name, then) for name, then in record.versions.items() if now.get(name) != then]
    _row("Versions", [f"{name} {then} then, {now.get(name, 'none')} now" for name, then in changed])


def _find_fault(record: Record, rerun: Rerun, choice: DeviceChoice) -> str | None:
    with spinner("Decoding the batch's chunks"):
        checked = rerun.check_chunks()
    counts = f"{checked.sound:,} sound, {checked.absent:,} absent, {checked.failed:,} bad"
    _row("Chunks", [counts, *dict.fromkeys(map(str, checked.faults))])
    resized = [
        f"{blob.uri} had {size} bytes, and now has {blob.size}"
        for blob in checked.files
        if (size := record.file_sizes.get(blob.uri, blob.size)) != blob.size
    ]
    _row("Changed", resized)

    fault = None
    if checked.faults:
        fault = "the data is damaged or out of reach; `damacy verify` checks all of an array"
    on_cpu = _read(rerun, "CPU", "cpu")
    if on_cpu is None:
        fault = fault or "the chunks are sound, and the batch fails for the reason above"
    elif not fault:
        try:
            if not _agrees("CPU", rerun.compare(on_cpu), "zarr-python"):
                fault = f"damacy and zarr-python read other voxels; {_REPORT}"
        except NoReference as problem:
            _row("CPU", [f"read, but not compared: {problem}"])

    # nvCOMP may hang on damaged input, so the GPU gets only what the host has just decoded.
    if fault:
        _row("GPU", ["not run: only a batch that the CPU reads correctly goes to the GPU"])
    elif choice == "cpu" or (choice == "auto" and not context.gpu_count()):
        reason = "the device is the CPU" if choice == "cpu" else "there is none"
        advice = "" if record.device == "cpu" else "; the run had one, so replay it there too"
        _row("GPU", [f"not run: {reason}{advice}"])
    elif changed := rerun.changed_since(checked):
        _row("GPU", [f"not run: {changed[0]} has changed since its check"])
        fault = "the data is being written; finish writing before reading starts"
    elif (on_gpu := _read(rerun, "GPU", 0 if choice == "auto" else choice)) is None:
        fault = "the chunks are sound, and only the GPU fails, for the reason above"
    elif not _agrees("GPU", rerun.compare(on_gpu, on_cpu), "the CPU"):
        fault = f"the GPU delivers wrong voxels of sound chunks; {_REPORT}"
    return fault


def _read(rerun: Rerun, label: str, device: int | str) -> Any:
    try:
        with spinner(f"Reading the batch on the {label}"):
            return rerun.read(device)
    except DamacyError as error:
        _row(label, [f"{type(error).__name__}: {error}"])
        return None


def _agrees(label: str, differences: Iterable[str], other: str) -> bool:
    lines = list(differences)
    _row(label, lines or [f"every voxel equals what {other} reads"])
    return not lines


def _row(label: str, lines: list[str]) -> None:
    if len(lines) > _MAX_LINES:
        lines = [*lines[:_MAX_LINES], f"and {len(lines) - _MAX_LINES:,} more"]
    for line in lines:
        if len(line) > _MAX_LINE_LENGTH:
            line = f"{line[: _MAX_LINE_LENGTH // 2]} ... {line[-_MAX_LINE_LENGTH // 2 :]}"
        print_line(f"{label:<10}{line}")
        label = ""
