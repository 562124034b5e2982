"""deploy/, as far as it can be checked without a container engine or a cluster."""

import json
import os
import random
import re
import runpy
import socket
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import zarr
from cli_support import environment
from pipeline_helpers import write

from damacy.cli.server_process import running

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"


def tool(name):
    from stores import program

    return program(name, "conda/bin")


def output_of(command, variables=(), **options):
    """The command sees none of the caller's cloud, launcher or group variables."""
    theirs = ("AWS_", "NIXL_", "UCX_", "SLURM", "ETCD", "RANK", "WORLD_SIZE", "LOCAL_")
    kept = {
        name: value
        for name, value in environment(CUDA_VISIBLE_DEVICES="").items()
        if not name.startswith(theirs) and not name.lower().endswith("_proxy")
    }
    kept["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), kept["PATH"]])
    options |= {"env": kept | {"AWS_EC2_METADATA_DISABLED": "true"} | dict(variables)}
    finished = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def free_job():
    """A Slurm job's id, and the first of the two free ports that slurm.sh derives from it."""
    while True:
        job = random.SystemRandom().randrange(5000)
        port = 20000 + 2 * job
        try:
            with socket.create_server(("127.0.0.1", port)):
                socket.create_server(("127.0.0.1", port + 1)).close()
            return job, port
        except OSError:
            continue


def check_ranks(output, nodes):
    assert re.findall(r"epoch \d: (\d+) batches, mean (?:49|50)\d", output) == ["8"] * 6
    sources = re.findall(r"(\d+) from this node's cache, (\d+) from other nodes", output)
    assert len(sources) == 2
    assert all(int(cached) for cached, _ in sources)
    assert any(int(peers) for _, peers in sources) == (nodes > 1)


@pytest.fixture(scope="module")
def services():
    command = [tool("docker-compose"), "--file", DEPLOY / "compose.yaml", "config", "--format=json"]
    return json.loads(output_of(command))["services"]


@pytest.fixture(scope="module")
def manifests():
    import yaml

    documents = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    return {document["kind"]: document for document in documents}


def container_of(manifest):
    (container,) = manifest["spec"]["template"]["spec"]["containers"]
    return container


def test_dockerfile_is_valid_and_installs_a_fitting_torch():
    import dockerfile

    commands = dockerfile.parse_file(str(DEPLOY / "Dockerfile"))
    assert {each.cmd.lower() for each in commands} <= set(dockerfile.all_cmds())
    copies = [each for each in commands if each.cmd.upper() == "COPY" and not each.flags]
    copied = {path for each in copies for path in each.value[:-1]}
    assert all((ROOT / path).exists() for path in copied)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    linked = {path.name for path in (ROOT / "damacy").iterdir() if path.is_symlink()}
    assert copied >= {"pyproject.toml", "setup.py", project["readme"], "damacy", *linked}
    assert copied >= {f"deploy/{script.name}" for script in DEPLOY.glob("*.py")}
    defaults = dict(each.value[0].split("=") for each in commands if each.cmd.upper() == "ARG")
    assert defaults["EXTRA"] in project["optional-dependencies"]
    steps = [each.value[0] for each in commands if each.cmd.upper() == "RUN"]
    output_of([tool("shellcheck"), "--shell=sh", "-"], input="\n".join(steps))
    assert steps[-1].endswith("damacy precompile")

    def torch_step(**arguments):
        script = f'pip() {{ echo "$@"; }}; ({steps[1]}) || echo refused'
        return output_of(["sh", "-c", script], defaults | arguments)

    assert (torch_step(), torch_step(EXTRA="cu12")) == ("", "refused\n")
    assert torch_step(EXTRA="cu12", TORCH_INDEX="URL").endswith("--index-url URL torch\n")


def test_example_is_whole_after_a_failed_try(tmp_path, monkeypatch):
    from obstore.store import LocalStore

    def write_example(room):
        def put(key, content):
            if not next(left, False):
                raise ConnectionError
            local.put(key, content)

        left, store = iter([True] * room), SimpleNamespace(head=local.head, put=put)
        monkeypatch.setattr("obstore.store.from_url", lambda url, **options: store)
        runpy.run_path(DEPLOY / "write_example.py")

    local = LocalStore(tmp_path)
    monkeypatch.setattr(sys, "argv", ["write_example.py", "s3://data/example.zarr"])
    with pytest.raises(ConnectionError):
        write_example(room=4)  # of its five files
    write_example(room=5)
    write_example(room=0)
    expected = np.random.default_rng(0).integers(0, 1001, (64, 256, 256), np.uint16)
    assert (zarr.open_array(tmp_path)[...] == expected).all()


@pytest.mark.parametrize(
    ("shape", "crop"),
    [((100,), (64,)), ((9, 70), (9, 64)), ((2, 3, 20, 70, 8), (1, 1, 16, 64, 8))],
)
def test_rank_crops_any_array_or_image(tmp_path, monkeypatch, shape, crop):
    def stop(name):
        raise LookupError

    image = zarr.create_group(tmp_path, attributes={"multiscales": [{"datasets": [{"path": "0"}]}]})
    image.create_array("0", shape=shape, dtype="u1")
    monkeypatch.setattr("damacy.RankGroup", stop)
    for uri in tmp_path, tmp_path / "0":
        monkeypatch.setattr(sys, "argv", ["rank.py", str(uri)])
        with pytest.raises(LookupError):
            exec((DEPLOY / "rank.py").read_text(), names := {})
        assert names["crops"].shape == crop


def test_shell_scripts_pass_shellcheck():
    scripts = [DEPLOY / "slurm.sh", *(ROOT / ".ci" / name for name in ("run", "servers", "wheel"))]
    output_of([tool("shellcheck"), *scripts])


def test_cufile_json_allows_the_fallback():
    assert json.loads((DEPLOY / "cufile.json").read_text())["properties"]["allow_compat_mode"]


def test_kubernetes_manifests_are_valid_and_agree(manifests):
    import kubernetes_validate

    for manifest in manifests.values():
        kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)
    job, variables = manifests["Job"]["spec"], container_of(manifests["Job"])["env"]
    assert {"name": "WORLD_SIZE", "value": str(job["completions"])} in variables
    assert job["parallelism"] == job["completions"]
    labels = manifests["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert manifests["Service"]["spec"]["selector"] == labels


def test_a_rank_of_compose_and_one_of_kubernetes_form_a_group(
    services, manifests, s3_server, tmp_path
):
    _, port = free_job()
    service = manifests["Service"]
    etcd = f"{service['metadata']['name']}:{service['spec']['ports'][0]['port']}"
    local = dict.fromkeys([etcd, "etcd:2379", "0.0.0.0:2379"], f"127.0.0.1:{port}")
    local |= {":2380": f":{port + 1}", "s3:8333": f"127.0.0.1:{s3_server.port}", "eth0": "lo"}
    keys = {
        "AWS_ACCESS_KEY_ID": s3_server.access_key,
        "AWS_SECRET_ACCESS_KEY": s3_server.secret_key,
    }

    def here(text):
        return re.sub("|".join(map(re.escape, local)), lambda found: local[found[0]], text)

    def run(command, variables):
        variables = {name: here(value) for name, value in variables.items()} | keys
        return output_of(command, variables, cwd=DEPLOY)

    first, second, writer = (services[name] for name in ("rank0", "rank1", "example"))
    assert second == first | {"environment": first["environment"] | {"RANK": "1"}}
    assert services["s3"]["environment"].items() <= first["environment"].items()
    pod = container_of(manifests["Job"])
    secret = {"AWS_ENDPOINT_URL": s3_server.endpoint, "AWS_REGION": s3_server.region}
    fields = {"metadata.annotations['batch.kubernetes.io/job-completion-index']": "1"}
    pod_variables = secret | {
        each["name"]: each.get("value") or fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        for each in pod["env"]
    }
    # Ranks of one network are one node, unless they name other endpoints.
    pod_variables["NIXL_ETCD_ENDPOINTS"] += "/"
    program, *options = map(here, services["etcd"]["command"])
    assert [program, *options] == list(map(here, container_of(manifests["Deployment"])["command"]))

    def probe():
        socket.create_connection(("127.0.0.1", port)).close()

    with running([tool(program), *options], tmp_path, probe), ThreadPoolExecutor() as pool:
        run(writer["command"], writer["environment"])
        commands = first["command"], [*pod["command"], str(tmp_path / "cache")]
        check_ranks("".join(pool.map(run, commands, [first["environment"], pod_variables])), 2)
    assert list((tmp_path / "cache").rglob("*.data"))


SRUN = """#!/bin/sh
shift
export SLURM_NTASKS=2 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2
SLURM_PROCID=0 SLURM_LOCALID=0 "$@" &
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" && wait $!
"""


def test_slurm_script_starts_no_etcd_for_one_node(tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\necho "[$NIXL_ETCD_ENDPOINTS]"\n')
    (tmp_path / "srun").chmod(0o755)
    variables = {"SLURM_JOB_NUM_NODES": "1", "SLURM_CPUS_PER_TASK": "1"}
    variables["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    assert output_of([DEPLOY / "slurm.sh"], variables) == "[]\n"


def test_slurm_script_runs_its_ranks_and_cleans_up(tmp_path):
    values = np.random.default_rng(0).integers(0, 1001, (2, 1, 16, 128, 128), np.uint16)
    write(tmp_path / "array", values, (1, 1, 16, 64, 64))
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    (tmp_path / "etcd").symlink_to(tool("etcd"))
    (scratch := tmp_path / "scratch").mkdir()
    job, port = free_job()
    variables = {
        "SLURM_JOB_ID": str(job),
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_CPUS_PER_TASK": "1",
        "SLURMD_NODENAME": "127.0.0.2",
        "LISTEN_ADDRESS": "127.0.0.1",
        "UCX_NET_DEVICES": "lo",
        "TMPDIR": str(scratch),
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
    }
    command = [DEPLOY / "slurm.sh", sys.executable, DEPLOY / "rank.py", tmp_path / "array"]
    check_ranks(output_of(command, variables), nodes=1)  # the stand-in has no other
    assert not list(scratch.glob("tmp.*"))
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


@pytest.mark.parametrize(
    ("address", "listens", "host"),
    [
        ("", "0.0.0.0", "node"),
        ("0.0.0.0", "0.0.0.0", "node"),
        ("::", "[::]", "node"),
        ("127.0.0.3", "127.0.0.3", "127.0.0.3"),
        ("::1", "[::1]", "[::1]"),
        ("[::1]", "[::1]", "[::1]"),
    ],
)
def test_slurm_ranks_are_sent_where_etcd_listens(tmp_path, address, listens, host):
    os.mkfifo(tmp_path / "pipe")
    for name, line in ("etcd", 'echo "$4" >pipe'), ("srun", "cat pipe; echo $NIXL_ETCD_ENDPOINTS"):
        (tmp_path / name).write_text(f"#!/bin/sh\nset -f\n{line}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"SLURM_JOB_ID": "0", "SLURM_CPUS_PER_TASK": "1", "SLURMD_NODENAME": "node"}
    variables |= {"SLURM_JOB_NUM_NODES": "2"}
    variables |= {"LISTEN_ADDRESS": address, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    urls = output_of([DEPLOY / "slurm.sh"], variables, cwd=tmp_path).split()
    assert urls == [f"http://{listens}:20000", f"http://{host}:20000"]
