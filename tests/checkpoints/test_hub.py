"""Loading by repository id, from a stand-in for the Hub or from huggingface_hub's own cache."""

import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import constants, errors
from huggingface_hub.utils import httpx

from moe_jax import list_moe_layers, load_layer

from .tiny import INDEX, TINY, assert_matches_transformers, edit_settings, shards_of

REPO_ID = "owner/tiny"
COMMIT = "c" * 40


def cached(cache, file):
    """Stores a file as huggingface_hub does: a blob, and a link to it from the snapshot."""
    repository = cache / "models--owner--tiny"
    link = repository / "snapshots" / COMMIT / file.name
    for folder in (link.parent, repository / "blobs", repository / "refs"):
        folder.mkdir(parents=True, exist_ok=True)
    (repository / "refs/main").write_text(COMMIT)
    if not link.exists():
        shutil.copy(file, repository / "blobs")
        link.symlink_to(f"../../blobs/{file.name}")
    return link


def http_error(kind):
    return kind("The Hub's own words.", response=mock.MagicMock())


@pytest.fixture
def download(monkeypatch, sharded, tmp_path):
    """Replaces `hf_hub_download` with one that serves the `sharded` folder."""

    def serve(repo_id, name, *, revision, token):
        if not (sharded / name).exists():
            raise http_error(errors.RemoteEntryNotFoundError)
        return str(cached(tmp_path / "cache", sharded / name))

    def list_files(repo_id, *, revision, token):
        return [path.name for path in sharded.iterdir()]

    download = mock.Mock(side_effect=serve)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    monkeypatch.chdir(tmp_path)
    return download


@pytest.fixture
def offline_cache(monkeypatch, tmp_path):
    """The real `hf_hub_download`, in offline mode, with an empty cache."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    return tmp_path


def requested(download):
    return {call.args[1] for call in download.call_args_list}


def test_fetches_only_the_shards_that_hold_the_layer(download):
    assert_matches_transformers(load_layer(REPO_ID, 1), 1)
    needed = shards_of("model.layers.1.block_sparse_moe.")
    assert requested(download) & shards_of("") == needed != shards_of("")


def test_passes_the_token_and_stays_on_the_commit_that_the_revision_named(download):
    load_layer(REPO_ID, 0, revision="v2", token="secret")
    first, *rest = (call.kwargs for call in download.call_args_list)
    assert first == {"revision": "v2", "token": "secret"}
    assert rest == [{"revision": COMMIT, "token": "secret"}] * len(rest) != []


def test_fetches_no_weights_for_a_layer_out_of_range(download):
    with pytest.raises(ValueError, match="layer must be between"):
        load_layer(REPO_ID, 2)
    assert requested(download) == {"config.json"}


def test_listing_fetches_only_the_config(download):
    assert list_moe_layers(REPO_ID, revision="v2", token="secret") == [0, 1]
    download.assert_called_once_with(REPO_ID, "config.json", revision="v2", token="secret")


def test_fetches_no_weights_in_an_unsupported_format(download, sharded):
    edit_settings(sharded, {"quantization_config": {"quant_method": "bitsandbytes"}})
    with pytest.raises(ValueError, match="bitsandbytes"):
        load_layer(REPO_ID, 0)
    assert requested(download) == {"config.json"}


def test_fetches_no_pickle(download, sharded):
    (sharded / INDEX).rename(sharded / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=f"{REPO_ID} has neither .* pytorch_model.bin"):
        load_layer(REPO_ID, 0)
    assert "pytorch_model.bin" not in requested(download)


def test_a_folder_comes_before_a_repository_of_the_same_name(download):
    shutil.copytree(TINY / "original", REPO_ID)
    assert_matches_transformers(load_layer(REPO_ID, 0), 0)
    download.assert_not_called()


@pytest.mark.parametrize("source", ["granite", "./granite", "../granite", "a/b/c", Path("a/b")])
def test_a_missing_folder_is_not_sought_on_the_hub(download, source):
    with pytest.raises(FileNotFoundError, match="There is no folder"):
        load_layer(source, 0)
    download.assert_not_called()


@pytest.mark.parametrize(
    "kind", [errors.RepositoryNotFoundError, errors.GatedRepoError, errors.RevisionNotFoundError]
)
def test_a_name_that_is_neither_folder_nor_repository_is_reported_as_both(download, kind):
    download.side_effect = http_error(kind)
    with pytest.raises(FileNotFoundError, match=r"no folder .*modles.granite, .*Hub's own words"):
        load_layer("modles/granite", 0)


@pytest.mark.parametrize(
    "error",
    [httpx.ReadTimeout(""), httpx.RemoteProtocolError("cut off"), RuntimeError("Xet gave up")],
    ids=repr,
)
@pytest.mark.parametrize("file", ["config.json", INDEX, max(shards_of("model.layers.1.block"))])
def test_a_download_that_fails_is_an_os_error_that_names_the_file(download, file, error):
    def serve_or_fail(repo_id, name, **options):
        if name == file:
            raise error
        return serve(repo_id, name, **options)

    serve, download.side_effect = download.side_effect, serve_or_fail
    with pytest.raises(OSError, match=f"^{file} could not be .*{REPO_ID}: {type(error).__name__}"):
        load_layer(REPO_ID, 1)


def test_a_listing_that_times_out_is_an_os_error_too(download, sharded, monkeypatch):
    (sharded / INDEX).unlink()
    listing = mock.Mock(side_effect=httpx.ConnectTimeout("timed out"))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", listing)
    with pytest.raises(OSError, match=f"list of files .*{REPO_ID}.*timed out"):
        load_layer(REPO_ID, 0)


@pytest.mark.parametrize("layout", ["original", "sharded"])
def test_loads_from_the_cache_when_offline(offline_cache, layout):
    for file in (TINY / layout).iterdir():
        snapshot = cached(offline_cache, file).parent
    assert_matches_transformers(load_layer(REPO_ID, 0), 0)
    assert_matches_transformers(load_layer(snapshot, 0), 0)


def test_an_uncached_file_is_not_reported_as_absent_when_offline(offline_cache):
    cached(offline_cache, TINY / "sharded/config.json")
    with pytest.raises(OSError, match=f"{INDEX} could not be fetched from .*{REPO_ID}"):
        load_layer(REPO_ID, 0)
