"""Snapshots, and inline and virtual chunks. Icechunk 2 takes the fast path, and 1 reads itself."""

import contextlib
import datetime
import os
import sys
import uuid

import numpy as np
import pytest
import zarr
from changing import TILES, gives
from pipeline_helpers import CPU, check_crops, pipeline_for, volume
from published import icechunk_library, lists_chunks, repository_at, s3_options
from stores import azure_store, azurite, connection_string
from training_data import loader_for

import damacy

VALUES = volume((32, 32)) | 1
pytestmark = pytest.mark.filterwarnings("ignore:Passing `None`")


def commit(repository, values, chunks=(16, 32), name="g/a", branch="main"):
    session = repository.writable_session(branch)
    layout = {"chunks": chunks, "compressors": None, "overwrite": True}
    zarr.create_array(session.store, name=name, data=values, **layout)
    return session.commit("values")


def whole(source, **options):
    """Its values, and what read them."""
    with loader_for(damacy.Tiles(source, (32, 32)), 1, **options) as loader:
        return next(iter(loader))["image"][0].copy(), set(loader.stats().bytes_by_backend)


def fast(*movers):
    return set(movers) if lists_chunks() else {"Icechunk 1 (cannot list chunks)"}


@pytest.mark.parametrize("name", ["g/a", "c/c", ""])
@pytest.mark.parametrize(("chunks", "mover"), [((8, 8), "inline"), ((16, 32), "POSIX")])
def test_inline_native_and_absent_chunks(name, chunks, mover, tmp_path):
    values = VALUES * (np.arange(32) < 16)[:, None]
    commit(repository_at(tmp_path), values, chunks, name)
    found, movers = whole(tmp_path / name)
    assert np.array_equal(found, values) and movers == fast(mover)


def test_a_branch_is_pinned_when_it_is_opened(tmp_path):
    first = commit(repository := repository_at(tmp_path), VALUES)
    array = damacy.open(tmp_path)["g/a"]
    assert array.uri == f"{tmp_path}/@{first}/g/a"
    with pipeline_for(CPU, (8, 8), dtype="uint16") as pipeline:
        assert gives(CPU, pipeline, tmp_path / "g/a", VALUES, TILES[:1])
        commit(repository, VALUES + 2)
        assert gives(CPU, pipeline, tmp_path / "g/a", VALUES)
    assert np.array_equal(whole(array)[0], VALUES)
    assert np.array_equal(whole(tmp_path / "g/a")[0], VALUES + 2)


def test_a_uri_names_a_branch_a_tag_or_a_snapshot(tmp_path):
    first = commit(repository := repository_at(tmp_path), VALUES)
    repository.create_tag("v1", first)
    repository.create_branch("dev", first)
    commit(repository, VALUES + 2, branch="dev")
    commit(repository, VALUES + 4)
    more = {"@v1": 0, f"@{first}": 0, "@dev": 2, "@main": 4, ".": 4}
    with pipeline_for(CPU, (8, 8), dtype="uint16") as pipeline:
        for revision, added in [*more.items(), *more.items()]:
            assert gives(CPU, pipeline, f"{tmp_path}/{revision}/g/a", VALUES + added)
    with pytest.raises(damacy.NotFound, match="no branch or tag 'v2'"):
        damacy.open(tmp_path / "@v2")
    with pytest.raises(damacy.NotFound, match="add the path of an array in it: g/a"):
        check_crops(CPU, tmp_path, VALUES, TILES)


def test_a_revision_that_is_absent_or_ambiguous_is_named(tmp_path):
    first = commit(repository := repository_at(tmp_path), VALUES)
    second = commit(repository, VALUES + 2)
    repository.create_branch("v1", second)
    repository.create_tag("v1", first)
    with pytest.raises(damacy.InvalidArgument, match=f"@{second} for the branch.*@{first} for the"):
        damacy.open(tmp_path / "@v1")
    with pytest.raises(damacy.NotFound, match=r"no snapshot 0{20}; it may have expired"):
        damacy.open(tmp_path / f"@{'0' * 20}")
    with pytest.raises(damacy.NotFound, match="no branch or tag 'fix%2Fa'"):
        damacy.open(tmp_path / "@fix%2Fa")
    if lists_chunks():  # Icechunk 1 has no such names
        repository.create_branch("fix/a", first)
        assert np.array_equal(whole(tmp_path / "@fix%2Fa/g/a")[0], VALUES)


def test_a_state_names_the_snapshot_to_resume_on(tmp_path, caplog):
    first = commit(repository := repository_at(tmp_path), VALUES)

    def loader_of(source):
        return loader_for(damacy.Tiles(source, (8, 8)))

    with loader_of(tmp_path / "g/a") as loader:
        next(iter(loader))
        state = loader.state_dict()
    commit(repository, VALUES + 2)
    with loader_of(tmp_path / "g/a") as loader:
        with pytest.raises(damacy.InvalidArgument, match=f"open {tmp_path}/@{first}"):
            loader.load_state_dict(state)
        loader.load_state_dict(state, moved=True)
        assert first in caplog.text
    session = repository.readonly_session(snapshot_id=first)
    for source in f"{tmp_path}/@{first}/g/a", zarr.open_array(session.store, path="g/a", mode="r"):
        with loader_of(source) as loader:
            loader.load_state_dict(state)
            assert np.array_equal(next(iter(loader))["image"][0], VALUES[8:16, :8])


def test_torch_ranks_are_told_if_their_snapshots_differ(tmp_path, monkeypatch):
    import torch.distributed

    from damacy.distributed import snapshots

    def count_steps_as(rank):
        monkeypatch.setattr(snapshots, "_readers", type(snapshots._readers)())  # a new process
        tiles = damacy.Tiles(tmp_path / "g/a", (8, 8))
        with loader_for(tiles, rank=rank, world_size=4) as loader:
            return len(list(loader))

    first = commit(repository := repository_at(tmp_path), VALUES)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert count_steps_as(0) == count_steps_as(1) == 1
        commit(repository, VALUES + 2)
        with pytest.raises(damacy.InvalidArgument, match=f"another reads {first}"):
            count_steps_as(2)
    finally:
        torch.distributed.destroy_process_group()


def test_a_lost_chunk_is_an_error_and_never_fill(tmp_path):
    commit(repository_at(tmp_path), VALUES)
    next(tmp_path.glob("chunks/*")).unlink()
    with pytest.raises(damacy.StorageError, match=r"g/a/c/\d/0"):
        whole(tmp_path / "g/a")


def test_the_extra_is_named(tmp_path, monkeypatch):
    commit(repository_at(tmp_path), VALUES)
    monkeypatch.setitem(sys.modules, "icechunk", None)
    with pytest.raises(damacy.InvalidArgument, match=r"pip install 'damacy\[icechunk\]'"):
        damacy.open(tmp_path)


def virtual(folder, url, container, checksums=(None, None)):
    """A repository whose chunks are the halves of the file at `url`."""
    icechunk, config = icechunk_library(), icechunk_library().RepositoryConfig.default()
    prefix = url.rpartition("/")[0] + "/"
    config.set_virtual_chunk_container(icechunk.VirtualChunkContainer(prefix, container))
    session = repository_at(folder, config=config).writable_session("main")
    zarr.create_array(session.store, shape=(32, 32), chunks=(16, 32), dtype="u2", compressors=None)
    for n, checksum in enumerate(checksums):
        place = {"offset": 1024 * n, "length": 1024, "checksum": checksum}
        session.store.set_virtual_ref(f"c/{n}/0", url, **place)
    session.commit("references")
    return prefix


def virtual_file(tmp_path, **keywords):
    (tmp_path / "files").mkdir()
    (path := tmp_path / "files/a b.bin").write_bytes(VALUES.tobytes())
    os.utime(path, (1000, 1000))
    container = icechunk_library().local_filesystem_store(str(path.parent))
    return virtual(tmp_path / "repo", path.as_uri(), container, **keywords)


def test_virtual_chunks_keep_to_what_the_user_allows(tmp_path):
    virtual_file(tmp_path)
    for allowed in [], [tmp_path / "file"], [tmp_path / "files/sub"]:
        with pytest.raises(damacy.DamacyError, match="allowed_targets"):
            whole(tmp_path / "repo", storage_options={"allowed_targets": allowed})
    for allowed in tmp_path, tmp_path / "files":
        found, movers = whole(tmp_path / "repo", storage_options={"allowed_targets": [allowed]})
        assert np.array_equal(found, VALUES) and movers == fast("POSIX")


def test_a_link_does_not_lead_a_virtual_chunk_out_of_what_is_allowed(tmp_path):
    virtual_file(tmp_path)
    (tmp_path / "other").mkdir()
    (tmp_path / "files/a b.bin").rename(tmp_path / "other/b.bin")
    (tmp_path / "files/a b.bin").symlink_to(tmp_path / "other/b.bin")
    allowed = [tmp_path / "files"]
    with pytest.raises(damacy.InvalidArgument, match=f'"allowed_targets": ."{tmp_path}/other"'):
        whole(tmp_path / "repo", storage_options={"allowed_targets": allowed})
    allowed.append(tmp_path / "other")
    found, _ = whole(tmp_path / "repo", storage_options={"allowed_targets": allowed})
    assert np.array_equal(found, VALUES)


def test_a_session_brings_its_authorized_containers(tmp_path):
    prefix = virtual_file(tmp_path)
    with pytest.raises(damacy.DamacyError, match="not allowed"):
        whole(repository_at(tmp_path / "repo").readonly_session("main").store)
    repository = repository_at(tmp_path / "repo", authorize_virtual_chunk_access={prefix: None})
    found, movers = whole(repository.readonly_session("main").store)
    assert np.array_equal(found, VALUES) and movers == fast("POSIX")


def test_virtual_chunks_may_name_their_container(tmp_path):
    if not lists_chunks():
        pytest.skip("Icechunk 1 has no names for containers")
    icechunk, config = icechunk_library(), icechunk_library().RepositoryConfig.default()
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/a.bin").write_bytes(VALUES.tobytes())
    store = icechunk.local_filesystem_store(str(tmp_path))
    config.set_virtual_chunk_container(
        icechunk.VirtualChunkContainer(f"{tmp_path.as_uri()}/", store, name="own")
    )
    session = repository_at(tmp_path / "repo", config=config).writable_session("main")
    zarr.create_array(session.store, shape=(32, 32), chunks=(32, 32), dtype="u2", compressors=None)
    session.store.set_virtual_ref("c/0/0", "vcc://own/sub/a.bin", offset=0, length=2048)
    session.commit("references")
    for allowed in tmp_path, tmp_path / "sub":
        found, _ = whole(tmp_path / "repo", storage_options={"allowed_targets": [allowed]})
        assert np.array_equal(found, VALUES)


def test_a_rewritten_virtual_file_is_an_error(tmp_path):
    if not lists_chunks():
        pytest.skip("Icechunk 1 reads it, and goes by recorded checksums alone")
    virtual_file(tmp_path)
    options = {"allowed_targets": [tmp_path]}
    with pipeline_for(CPU, (8, 8), dtype="uint16", storage_options=options) as pipeline:
        assert gives(CPU, pipeline, tmp_path / "repo", VALUES, TILES[:1])
        (tmp_path / "files/a b.bin").write_bytes(VALUES.tobytes()[::-1])
        with pytest.raises(damacy.StorageError, match="changed while in use"):
            gives(CPU, pipeline, tmp_path / "repo", VALUES, TILES[-1:])


def test_each_virtual_chunk_keeps_to_its_recorded_time(tmp_path):
    times = [datetime.datetime.fromtimestamp(each, datetime.UTC) for each in (2000, 500)]
    virtual_file(tmp_path, checksums=times)
    options = {"storage_options": {"allowed_targets": [tmp_path]}}
    check_crops(CPU, tmp_path / "repo", VALUES, TILES[:8], **options)
    with pytest.raises(damacy.StorageError, match="checksum"):
        check_crops(CPU, tmp_path / "repo", VALUES, TILES[8:], **options)


def test_virtual_chunks_in_a_bucket_go_by_our_endpoint_and_their_etags(s3_server, tmp_path):
    key = f"{uuid.uuid4().hex}/data.bin"
    etag = s3_server.store("public").put(key, VALUES.tobytes())["e_tag"]
    # Credentials must not go where the repository says.
    elsewhere = {"endpoint_url": "http://127.0.0.1:1", "allow_http": True, "region": "us-east-1"}
    container = icechunk_library().s3_store(**elsewhere)
    prefix = virtual(tmp_path, f"s3://public/{key}", container, [etag, '"another"'])
    options = {"storage_options": s3_options(s3_server) | {"allowed_targets": [prefix]}}
    check_crops(CPU, tmp_path, VALUES, TILES[:8], **options)
    with pytest.raises(damacy.StorageError, match="checksum"):
        check_crops(CPU, tmp_path, VALUES, TILES[8:], **options)


def test_a_session_in_a_bucket_brings_its_credentials(s3_server):
    icechunk, options = icechunk_library(), s3_options(s3_server)
    place = {"bucket": "public", "prefix": uuid.uuid4().hex}
    storage = icechunk.s3_storage(**place, **options, allow_http=True, force_path_style=True)
    commit(repository := icechunk.Repository.create(storage), VALUES, name="")
    found, movers = whole(repository.readonly_session("main").store)
    assert np.array_equal(found, VALUES)
    assert movers <= fast("OBJ", "obstore")


@pytest.mark.parametrize("kind", ["az", "gs"])
def test_a_repository_in_another_cloud(kind, request, tmp_path, monkeypatch):
    commit(repository_at(tmp_path / "repo"), VALUES, name="")
    prefix = uuid.uuid4().hex
    with contextlib.ExitStack() as stack:
        if kind == "gs":  # its XML API reads as S3's does
            server = request.getfixturevalue("s3_server")
            monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.endpoint)
            writer, options = server.store("public"), {"anonymous": True}
        else:
            port = stack.enter_context(azurite(tmp_path))
            writer = azure_store(port, "public")
            options = {"connection_string": connection_string(f"http://127.0.0.1:{port}")}
        for path in filter(os.path.isfile, (tmp_path / "repo").rglob("*")):
            writer.put(f"{prefix}/{path.relative_to(tmp_path / 'repo')}", path.read_bytes())
        assert np.array_equal(
            whole(f"{kind}://public/{prefix}", storage_options=options)[0], VALUES
        )


def test_a_session_in_memory_or_with_changes_reads_for_itself(tmp_path):
    icechunk = icechunk_library()
    commit(in_memory := icechunk.Repository.create(icechunk.in_memory_storage()), VALUES, name="")
    changed = repository_at(tmp_path).writable_session("main")
    zarr.create_array(changed.store, data=VALUES, chunks=(8, 8))
    for session in in_memory.readonly_session("main"), changed:
        found, movers = whole(session.store)
        assert np.array_equal(found, VALUES) and movers == {"zarr-python"}
