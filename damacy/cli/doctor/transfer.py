"""Checks NIXL, each of its plugins, and etcd."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from damacy.agent import Agent, AgentError, BackendUnavailable
from damacy.agent.errors import NixlError, NixlStatus
from damacy.agent.nixl.capi import NixlAgent, library
from damacy.agent.nixl.library import bindings, load_plugin, plugin_path, start_failure
from damacy.cli.doctor.check import Case, Check, Severity, failure
from damacy.cli.doctor.runner import last_logged
from damacy.distributed.rank_group import find_endpoints, find_namespace
from damacy.plugins import select_backend
from damacy.plugins.files import cufile
from damacy.version import installed

ETCD_VARIABLE = "NIXL_ETCD_ENDPOINTS"
_LEASE_S = 5
_INSTALL = "run: pip install --no-deps --force-reinstall 'nixl-cu12>=1.5' 'nixl-cu13>=1.5'"
_OBJECT_PLUGINS = {"OBJ": r"s3a?://", "AZURE_BLOB": r"az://|abfss?://|https://\w+\.(blob|dfs)\."}
_STARTED_ELSEWHERE = {"POSIX", "UCX", "GDS_MT", *_OBJECT_PLUGINS}
_MISSING_LIBRARY = re.compile(r"(\S+): cannot open shared object file")
_FIXES = {"libcuobjclient.so.1": "install conda-forge's libcuobjclient; see docs/storage.md"}


def has_group(case: Case) -> bool:
    return bool(os.environ.get(ETCD_VARIABLE, "").strip())


def nixl(case: Case) -> Iterator[Check]:
    try:
        library()
    except BackendUnavailable as error:
        yield Check("NIXL", Severity.FAILED, str(error).partition("; run")[0], _INSTALL)
        return
    package = bindings().__name__.partition(".")[0].replace("_", "-")
    version = installed(package).get(package)
    detail = f"{package} {version}" if version else package
    if version and tuple(map(int, re.findall(r"\d+", version)[:2])) < (1, 5):
        yield Check("NIXL", Severity.FAILED, f"{detail} reports short reads as whole", _INSTALL)
        return
    if (folder := os.environ.get("NIXL_PLUGIN_DIR")) is not None:
        detail += f", with the plugins in NIXL_PLUGIN_DIR={folder}"
    yield Check("NIXL", Severity.OK, detail)

    try:
        with Agent(select_backend) as agent:
            _require("POSIX")
            agent.backend("/")
    except AgentError as error:
        yield _broken("POSIX", Severity.FAILED, error, "check sysctl fs.aio-max-nr")
    else:
        yield Check("NIXL POSIX", Severity.OK, "starts")

    cufile.keep_log_out_of_working_folder()
    for plugin, uris in _OBJECT_PLUGINS.items():  # starting them takes a bucket and credentials
        is_wanted = re.match(uris, case.uri or "", re.IGNORECASE)
        yield _loads(
            plugin, Severity.WARNING if is_wanted else Severity.UNUSED, "obstore reads instead"
        )


def ucx(case: Case) -> Iterator[Check]:
    try:
        _require("UCX")
        NixlAgent("UCX", {}).close()
    except AgentError as error:
        level = Severity.FAILED if has_group(case) else Severity.UNUSED
        yield _broken("UCX", level, error, "check UCX_TLS and UCX_NET_DEVICES, or unset them")
    else:
        yield Check("NIXL UCX", Severity.OK, "starts")


def etcd(case: Case) -> Iterator[Check]:
    """Each endpoint alone, since a group takes any that answers. It leaves nothing behind."""
    if not has_group(case):
        return
    from damacy.plugins.cluster.etcd import Etcd

    try:
        endpoints = find_endpoints(None)
    except AgentError as error:
        yield failure("etcd", error, f"correct {ETCD_VARIABLE}")
        return
    checks = []
    for endpoint in endpoints:
        try:
            store = Etcd([endpoint])
            version = store.version()
            store.revoke(store.grant(_LEASE_S))  # which takes a quorum
            store.snapshot(f"{find_namespace().rstrip('/')}/damacy-doctor/")
            checks.append(Check("etcd", Severity.OK, f"{version} at {endpoint}"))
        except AgentError as error:
            checks.append(failure("etcd", error, f"check that etcd runs, and {ETCD_VARIABLE}"))
    if any(check.level is Severity.OK for check in checks):
        checks = [
            c if c.level is Severity.OK else c._replace(level=Severity.WARNING) for c in checks
        ]
    yield from checks


def other_plugins(case: Case) -> Iterator[Check]:
    try:
        posix = plugin_path("POSIX")
    except BackendUnavailable:
        return
    cufile.keep_log_out_of_working_folder()
    for path in sorted(posix.parent.glob("libplugin_*.so")) if posix else ():
        if (plugin := path.stem.removeprefix("libplugin_")) not in _STARTED_ELSEWHERE:
            yield _loads(plugin, Severity.UNUSED)._replace(fix="")


def _require(plugin: str) -> None:
    path = plugin_path(plugin)
    if path and not os.path.exists(path):
        raise start_failure(NixlStatus.NOT_FOUND, plugin)
    load_plugin(plugin)


def _loads(plugin: str, level_if_not: Severity, consequence: str = "") -> Check:
    try:
        _require(plugin)
    except NixlError as error:
        check = _broken(plugin, level_if_not, error, _INSTALL)
        return check._replace(detail="; ".join(filter(None, [check.detail, consequence])))
    return Check(f"NIXL {plugin}", Severity.OK, "loads")


def _broken(plugin: str, level: Severity, error: AgentError, fix: str) -> Check:
    name, text = f"NIXL {plugin}", str(error)
    if missing := _MISSING_LIBRARY.search(text):
        fix = _FIXES.get(missing[1], f"install {missing[1]}, or put it on LD_LIBRARY_PATH")
        return Check(name, level, f"does not load, for lack of {missing[1]}", fix)
    if isinstance(error, NixlError) and error.status is NixlStatus.NOT_FOUND:
        detail, _, own_fix = text.partition("; ")[2].partition("; ")
        return Check(name, level, detail, own_fix or _INSTALL)
    return Check(name, level, f"does not start: {last_logged(count=4) or text}", fix)
