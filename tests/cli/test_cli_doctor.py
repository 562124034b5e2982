import importlib
import json
import os
import resource
import socket
import sys
import warnings
from types import SimpleNamespace

import doctor_probes
import psutil
import pytest
from cli_support import call_damacy
from format_helpers import LITTLE, v3_document
from pipeline_helpers import EMULATED, blosc, read_whole, volume, write
from pipeline_helpers import store as store_files
from stores import program

import damacy
from damacy.cli.doctor import disk_cache, framework, gpu, machine, node, store, transfer
from damacy.cli.doctor.check import Case, Probe, Severity
from damacy.cli.doctor.runner import run_probes
from damacy.cli.group.etcd_server import local_etcd
from damacy.devices.cuda import context, nvcomp
from damacy.plugins.files import cufile, gds
from damacy.training.outputs import can_use_gpu

doctor = importlib.import_module(
    "damacy.cli.doctor.command"
)  # the package has a function of this name
CASE = Case(None, "auto", False, {}, 30.0)
SECRET = "s3cr3tV4lue"


@pytest.fixture(autouse=True)
def nothing_configured(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "NIXL_", "ETCDCTL_", "CUFILE_")):
            monkeypatch.delenv(name)
    for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG":
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("CUFILE_LOGFILE_PATH", "")  # so that it is restored
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")


def report(*arguments):
    finished = call_damacy("doctor", "--json", *arguments)
    document = json.loads(finished.stdout)
    assert (finished.returncode, finished.stderr) == (0 if document["ok"] else 1, "")
    assert all(each["fix"] for each in document["checks"] if each["level"] in ("failed", "warning"))
    assert not os.listdir()
    return document["ok"], {each["name"]: each for each in document["checks"]}


def found_by(probe, **changes):
    return {check.name: check for check in probe(CASE._replace(**changes))}


def in_this_process(monkeypatch, *probes):
    def run(_, case, on_start):
        return (check for probe in probes for check in probe(case))

    monkeypatch.setattr(doctor, "run_probes", run)


def test_sound_machine_passes_despite_a_broken_ucx(tmp_path, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "nonsense")
    write(tmp_path / "plate/well/0", volume(), (16, 16))
    ok, checks = report(tmp_path / "plate", "--device", "cpu", "--disk-cache", "../cache")
    assert ok
    assert checks["disk cache"]["level"] in ("ok", "warning")
    assert (tmp_path / "cache").is_dir()
    assert checks["data"]["detail"] == "chunks are read by POSIX"
    assert checks["NIXL UCX"]["level"] == "unused"
    assert "'nonsense' is not available" in checks["NIXL UCX"]["detail"]
    assert {"NIXL OBJ", "NIXL LIBFABRIC", "RDMA", "locked memory", "GDS config"} < checks.keys()
    assert checks["torch"]["level"] == "unused"
    assert not [name for name in checks if "credentials" in name or "etcd" in name]


@pytest.mark.gpu
def test_gpu_host_passes_each_gpu_check(tmp_path, monkeypatch, udev_record):
    store_files(
        tmp_path, {"cufile.json": b'// no log\n{"properties": {"allow_compat_mode": true}}'}
    )
    monkeypatch.setenv("CUFILE_ENV_PATH_JSON", str(tmp_path / "cufile.json"))
    write(tmp_path / "array", volume(), (16, 16))
    ok, checks = report(tmp_path / "array", "--device", "0")
    assert ok, checks
    for name in "GPU driver", "CuPy", "nvCOMP", "NIXL POSIX", "NIXL UCX", "NIXL GDS_MT", "data":
        assert checks[name]["level"] == "ok", checks[name]
    assert (checks["torch"]["level"] == "ok") == can_use_gpu("torch"), checks["torch"]


@pytest.mark.parametrize(
    ("built_for", "is_available", "level", "text"),
    [
        ("12.8", True, Severity.OK, "it can use the GPU"),
        (
            None,
            False,
            Severity.WARNING,
            'without CUDA, so a Loader with device="auto" uses the CPU',
        ),
        ("13.0", False, Severity.WARNING, "CUDA 13.0, which is newer than the driver"),
        ("12.8", False, Severity.WARNING, "finds no GPU (its reason)"),
        ("12.8", None, Severity.WARNING, "does not load"),
    ],
)
def test_torchs_build_is_checked_only_beside_a_gpu(
    monkeypatch, built_for, is_available, level, text
):
    def ask():
        warnings.warn("its reason", stacklevel=1)
        return is_available

    torch = SimpleNamespace(
        cuda=SimpleNamespace(is_available=ask), version=SimpleNamespace(cuda=built_for)
    )
    monkeypatch.setitem(sys.modules, "torch", None if is_available is None else torch)
    monkeypatch.setattr(framework, "installed", lambda name: {name: "2.0"})
    monkeypatch.setattr(gpu, "cuda_version", lambda: (12, 4))
    monkeypatch.setattr(context, "gpu_count", lambda: 1)
    monkeypatch.setattr(framework, "call_isolated", lambda function, major: function(major))
    check = found_by(framework.torch_build)["torch"]
    assert (check.level, text in check.detail) == (level, True)
    assert ("for CUDA 12.4 or older" in check.fix) == (level is Severity.WARNING)
    monkeypatch.setattr(context, "gpu_count", lambda: 0)
    monkeypatch.setattr(framework, "call_isolated", lambda *_: pytest.fail("torch was loaded"))
    assert found_by(framework.torch_build)["torch"].level is Severity.UNUSED


def test_probes_that_hang_or_crash_do_not_stop_the_others():
    probes = [
        Probe("stuck", doctor_probes.hang, "look"),
        Probe("dependent", doctor_probes.hang, after="stuck"),
        Probe("buggy", doctor_probes.fail),
        Probe("fatal", doctor_probes.crash, needed=lambda case: False),
    ]
    before, *rest = run_probes(probes, CASE._replace(timeout_s=1.0), lambda name: None)
    assert not psutil.pid_exists(int(before.detail))
    assert [check[:3] for check in rest] == [
        ("stuck", Severity.FAILED, "no answer within 1 s"),
        ("dependent", Severity.UNUSED, "not checked, since stuck is stuck"),
        ("buggy", Severity.FAILED, "KeyError: 'surprise'"),
        ("fatal", Severity.WARNING, "the probe crashed (Killed): last words"),
    ]


def test_stalled_server_fails_the_data_check_in_time(monkeypatch):
    monkeypatch.setattr(doctor, "PROBES", [each for each in doctor.PROBES if each.name == "data"])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        ok, checks = report(f"http://127.0.0.1:{silent.getsockname()[1]}/a", "--timeout", "0.5")
    assert (ok, checks["data"]["detail"]) == (False, "no answer within 0.5 s")


def test_gpu_works_without_nvcomp(emulator, monkeypatch, tmp_path):
    def not_installed():
        raise damacy.InvalidArgument("nvCOMP 5 or 6 is not installed")

    monkeypatch.setattr(nvcomp, "_library", not_installed)
    monkeypatch.setattr(gpu, "cuda_version", lambda: (13, 0))
    in_this_process(monkeypatch, gpu.nvcomp_library)
    ok, checks = report("--device", "0")
    assert (ok, checks["nvCOMP"]["level"]) == (True, "unused")
    assert "not installed" in checks["nvCOMP"]["detail"]
    values = write(tmp_path, volume(), (32, 48), [LITTLE, blosc("lz4")])
    assert (read_whole(EMULATED, tmp_path, values.shape) == values).all()


def test_gpu_and_gds_fail_only_if_demanded(monkeypatch, tmp_path):
    if context.gpu_count():
        pytest.skip("this machine has a GPU")
    monkeypatch.setattr(gpu, "DRIVER_MODULE", tmp_path / "nvidia")
    in_this_process(monkeypatch, gpu.gpu_driver, gpu.cupy, gpu.nvcomp_library, gpu.gds_read)
    assert report()[0]
    assert report("--device", "0")[1]["GPU driver"]["level"] == "failed"
    assert report("--gds")[1]["NIXL GDS_MT"]["level"] == "failed"
    (tmp_path / "nvidia").mkdir()  # as in a container that was not given the driver's library
    finished = call_damacy("doctor")
    assert finished.returncode == 1
    assert finished.stdout.startswith("FAILED   GPU driver        there is no NVIDIA driver")
    assert "fix: check nvidia-smi" in finished.stdout


@pytest.mark.parametrize(
    ("content", "level", "text"),
    [
        (
            b'\xef\xbb\xbf{ // a\r\n"logging": {"dir": "//var/log"} /* b */}',
            Severity.OK,
            "cufile.json",
        ),
        (b'{"properties": {"allow_compat_mode": false}}', Severity.FAILED, "forbids"),
        (b'{"properties": ', Severity.FAILED, "line 1"),
        (None, Severity.FAILED, "No such file"),
    ],
)
def test_faults_of_the_gds_config_are_named(tmp_path, monkeypatch, content, level, text):
    monkeypatch.setattr(gds, "KERNEL_MODULE", tmp_path / "absent")
    monkeypatch.setenv("CUFILE_ENV_PATH_JSON", str(tmp_path / "cufile.json"))
    store_files(tmp_path, {"cufile.json": content} if content else {})
    checks = found_by(gpu.gds_settings, gds=True)
    assert checks["GDS module"].level is Severity.WARNING
    assert (checks["GDS config"].level, text in checks["GDS config"].detail) == (level, True)
    cufile.keep_log_out_of_working_folder()
    assert os.path.isabs(os.environ["CUFILE_LOGFILE_PATH"]) == (level is not Severity.OK)


def test_plugin_that_does_not_load_says_why(tmp_path, monkeypatch):
    store_files(tmp_path, {"plugins/libplugin_OBJ.so": b"x" * 4096})
    monkeypatch.setenv("NIXL_PLUGIN_DIR", str(tmp_path / "plugins"))
    checks = found_by(transfer.nixl, uri="s3://bucket/a")
    assert checks["NIXL POSIX"].level is Severity.FAILED
    assert "holds no libplugin_POSIX.so" in checks["NIXL POSIX"].detail
    assert checks["NIXL OBJ"].level is Severity.WARNING
    assert "invalid ELF header" in checks["NIXL OBJ"].detail


@pytest.mark.parametrize(
    ("state", "has_node", "level", "text"),
    [
        ("4: ACTIVE", True, Severity.OK, "mlx5_0:1 (InfiniBand, 400 Gb/sec)"),
        ("4: ACTIVE", False, Severity.WARNING, "cannot be opened"),
        ("1: DOWN", True, Severity.WARNING, "no port is active"),
    ],
)
def test_faults_of_rdma_and_of_the_file_limit_are_named(
    tmp_path, monkeypatch, state, has_node, level, text
):
    port = {"state": state, "link_layer": "InfiniBand", "rate": "400 Gb/sec"}
    store_files(tmp_path / "class/mlx5_0/ports/1", {k: f"{v}\n".encode() for k, v in port.items()})
    store_files(tmp_path, {"dev/uverbs0": b""} if has_node else {})
    monkeypatch.setattr(machine, "RDMA_CLASS", tmp_path / "class")
    monkeypatch.setattr(machine, "RDMA_NODES", tmp_path / "dev")
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1024, 1024))
    check = found_by(machine.rdma)["RDMA"]
    assert (check.level, text in check.detail) == (level, True)
    assert "ulimit -l" in found_by(machine.locked_memory)["locked memory"].fix
    assert found_by(machine.open_files)["open files"].level is Severity.OK
    assert "ulimit -n" in found_by(machine.open_files, uri="s3://b/a")["open files"].fix


def test_credentials_are_checked_and_never_shown(monkeypatch):
    in_this_process(monkeypatch, store.credentials)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://user:{SECRET}@127.0.0.1:1")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"AccountKey={SECRET}")
    ok, checks = report()
    assert not ok
    assert "(lab) could not be found" in checks["S3 credentials"]["detail"]
    assert "copy it whole" in checks["Azure credentials"]["fix"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    ok, with_keys = report("s3://bucket/a")
    assert (ok, list(with_keys)) == (True, ["S3 credentials"])
    assert with_keys["S3 credentials"]["detail"].startswith("found; the endpoint is http://")
    assert SECRET not in json.dumps([checks, with_keys])


def test_endpoint_of_a_profile_is_shown_without_its_password(tmp_path, monkeypatch):
    in_this_process(monkeypatch, store.credentials)
    (tmp_path / "config").write_text(f"[default]\nendpoint_url = http://me:{SECRET}@127.0.0.1:1")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    assert report()[1]["S3 credentials"]["detail"].endswith(" http://***@127.0.0.1:1")


@pytest.mark.parametrize("store_name", ["S3", "Azure"])
def test_badly_pasted_credentials_get_a_fix(monkeypatch, store_name):
    in_this_process(monkeypatch, store.credentials)
    variables = {
        "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_SESSION_TOKEN": "two\nlines",
        "AZURE_STORAGE_ACCOUNT_URL": "http://127.0.0.1:1/account",
        "AZURE_STORAGE_ACCOUNT_KEY": '"ZHVtbXk="',
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert report()[1][f"{store_name} credentials"]["fix"].startswith("copy it")


def test_etcd_is_reported_as_down_or_up(tmp_path, monkeypatch):
    in_this_process(monkeypatch, transfer.etcd)
    monkeypatch.setenv("NIXL_ETCD_ENDPOINTS", f"http://user:{SECRET}@127.0.0.1:1")
    assert report()[1]["etcd"]["fix"] == "set ETCDCTL_USER in its place"
    monkeypatch.setenv("NIXL_ETCD_ENDPOINTS", "http://127.0.0.1:1")
    ok, checks = report()
    assert (ok, "127.0.0.1:1 does not answer" in checks["etcd"]["detail"]) == (False, True)
    with local_etcd(program("etcd", "conda/bin"), tmp_path) as url:
        monkeypatch.setenv("NIXL_ETCD_ENDPOINTS", f"http://127.0.0.1:1,{url}")
        down, up = transfer.etcd(CASE)
    assert (down.level, up.level) == (Severity.WARNING, Severity.OK)
    assert up.detail.endswith(f" at {url}")


def test_faults_of_the_data_are_named(tmp_path, monkeypatch):
    in_this_process(monkeypatch, store.credentials, store.data)
    assert report(tmp_path / "typo")[1]["data"]["fix"] == "check the path"
    assert "not supported" in report("ftp://127.0.0.1/a")[1]["data"]["detail"]
    write(tmp_path / "array", volume(), (16, 16))
    store_files(tmp_path, {"array/c/0/0": b"damage"})
    ok, checks = report(tmp_path / "array")
    assert (ok, checks["metadata"]["level"]) == (False, "ok")
    assert "array/c/0/0" in checks["data"]["detail"]


def test_first_array_that_damacy_can_read_is_tried(tmp_path, monkeypatch):
    in_this_process(monkeypatch, store.data)
    names = json.dumps(v3_document(data_type="string")).encode()
    store_files(tmp_path, {"set/names/zarr.json": names})
    assert "'string' is not supported" in report(tmp_path / "set")[1]["data"]["detail"]
    write(tmp_path / "set/values", volume(), (16, 16))
    ok, checks = report(tmp_path / "set")
    assert (ok, "set/values: 32 x 48" in checks["metadata"]["detail"]) == (True, True)
    assert not report(tmp_path / "set/names")[0]


@pytest.mark.parametrize(
    ("kind", "free", "level", "detail"),
    [
        ("ext4", 8 << 30, "ok", "up to 4.0 GiB"),
        ("ext4", 1 << 20, "warning", "only 1 MiB free"),
        ("tmpfs", 8 << 30, "warning", "is memory"),
        ("nfs4", 8 << 30, "warning", "may be remote"),
    ],
)
def test_place_of_a_disk_cache_is_judged(tmp_path, monkeypatch, kind, free, level, detail):
    mount = SimpleNamespace(mountpoint=str(tmp_path), fstype=kind)
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=free))
    (check,) = found_by(disk_cache.folder, disk_cache=str(tmp_path)).values()
    assert check.level == level
    assert detail in check.detail


def test_disk_cache_that_a_job_would_refuse_fails(tmp_path):
    (file := tmp_path / "file").touch()
    assert found_by(disk_cache.folder)["disk cache"].level == "unused"
    assert found_by(disk_cache.folder, disk_cache=str(file))["disk cache"].level == "failed"
    assert "not a URL" in call_damacy("doctor", "--disk-cache", "s3://bucket").stderr


@pytest.mark.parametrize(("ranks", "level"), [({}, "warning"), ({"LOCAL_WORLD_SIZE": "2"}, "ok")])
def test_unknown_number_of_ranks_on_the_node_is_a_warning(monkeypatch, ranks, level):
    monkeypatch.setattr(os, "environ", {"WORLD_SIZE": "4", **ranks})
    assert found_by(node.fair_share)["fair share"].level == level


def test_sandbox_without_shared_memory_is_named(monkeypatch):
    def refuse(*arguments):
        raise PermissionError("Operation not permitted")

    assert found_by(node.shared_cache)["node cache"].level == "ok"
    monkeypatch.setattr("socket.socket.bind", refuse)
    check = found_by(node.shared_cache)["node cache"]
    assert (check.level, "not permitted" in check.detail) == ("warning", True)
