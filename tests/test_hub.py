"""The real hub client, against a hub on loopback."""

import shutil
from collections import namedtuple
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub import file_download as client
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

from dropgate import InfrastructureError, InputError, TransientError
from dropgate.checkpoint import hub as hub_client
from dropgate.checkpoint.metadata import read_checkpoint, resolve
from dropgate.checkpoint.pull import pull
from dropgate.checkpoint.scan import scan
from dropgate.checkpoint.source import parse_model_ref
from tests.support.hub import COMMIT


def fetch(name="acme/tiny"):
    return read_checkpoint(resolve(parse_model_ref(name)))


@pytest.fixture(autouse=True)
def published(hub, tiny):
    tiny.write("pytorch_model.bin", "a pickle")
    hub.publish("acme/tiny", tiny.folder, cardData={"license": "mit"})


def test_tensors_are_known_before_any_weights_arrive(hub, tiny):
    checkpoint = fetch()
    assert (checkpoint.source.commit, checkpoint.source.licence) == (COMMIT, "mit")
    assert checkpoint.tensors == tiny.read().tensors
    assert not (checkpoint.folder / "model.safetensors").exists()
    assert hub.sent["model.safetensors"] <= 64 * 1024


def test_a_mirror_that_lists_only_branches_is_pinned_to_the_commit_that_was_listed(hub, tiny):
    whole = fetch().source
    hub.after_a_branch_is_listed = lambda: None
    assert fetch().source == fetch("acme/tiny@main").source == fetch(f"acme/tiny@{COMMIT}").source == whole
    newer = hub.publish("acme/tiny", tiny.folder)
    assert fetch().source.commit == newer
    with pytest.raises(InputError, match="no revision"):
        fetch(f"acme/tiny@{COMMIT}")
    hub.after_a_branch_is_listed = lambda: hub.publish("acme/tiny", tiny.folder)
    with pytest.raises(TransientError, match="changed while"):
        fetch()


def test_the_pull_takes_only_what_is_needed_and_only_once(hub, tiny):
    assert pull(fetch()) == (tiny.folder / "model.safetensors").stat().st_size
    assert "pytorch_model.bin" not in hub.sent
    hub.sent.clear()
    assert pull(fetch()) == 0
    assert not +hub.sent


def test_shards_are_scanned_as_they_arrive(tmp_path):
    pull(checkpoint := fetch())
    (memo,) = (tmp_path / "cache/scans").iterdir()
    written = memo.stat().st_mtime_ns
    assert (scan(checkpoint).findings, memo.stat().st_mtime_ns) == ((), written)


def test_the_digest_is_that_of_the_same_files_in_a_folder(tiny):
    checkpoint = fetch()
    pull(checkpoint)
    tiny.write("README.md", "words")
    assert scan(checkpoint).value == scan(tiny.read()).value
    tiny.edit("tokenizer_config.json", chat_template="another")
    assert scan(checkpoint).value != scan(tiny.read()).value


def test_a_broken_download_resumes_where_it_stopped(hub, tiny, monkeypatch):
    def give_up(_):
        raise ConnectionError("the line is down")

    checkpoint, size = fetch(), (tiny.folder / "model.safetensors").stat().st_size
    hub.weight_faults = ["half"]
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1024)
    with monkeypatch.context() as patch, pytest.raises(TransientError):
        patch.setattr(client, "time", namedtuple("Time", "sleep")(give_up))
        pull(checkpoint)
    hub.sent.clear()
    pull(checkpoint)
    assert 0 < hub.sent["model.safetensors"] < 0.6 * size
    assert scan(checkpoint).value == scan(tiny.read()).value


def test_a_damaged_download_is_fetched_again_and_never_blamed_on_the_model(hub, tiny):
    checkpoint = fetch()
    hub.weight_faults = ["flip"]
    pull(checkpoint)
    assert scan(checkpoint).value == scan(tiny.read()).value
    (checkpoint.folder / "model.safetensors").write_bytes(b"cut")
    hub.weight_faults = ["flip"]
    assert not fetch().shards[0].problem
    with pytest.raises(TransientError, match="damaged twice"):
        scan(fetch())


def test_a_full_disk_is_seen_before_the_pull(hub, monkeypatch):
    checkpoint = fetch()
    hub.sent.clear()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(InfrastructureError, match="GiB free"):
        pull(checkpoint)
    assert not hub.sent


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_hub_in_trouble_is_a_transient_fault(hub, status):
    hub.statuses = [status]
    with pytest.raises(TransientError, match=str(status)):
        fetch()


@pytest.mark.parametrize(
    ("name", "message"), [("acme/other", "no model"), ("acme/tiny@v9", "no revision 'v9'"), ("acme/gated", "is gated")]
)
def test_what_cannot_be_read_is_bad_input(hub, tiny, name, message):
    hub.publish("acme/gated", tiny.folder, gated="manual")
    hub.locked.add("acme/gated")
    with pytest.raises(InputError, match=message):
        fetch(name)


def test_no_file_name_leaves_the_folder(hub):
    hub.extra_entries = [{"type": "file", "path": path, "size": 9, "oid": "0"} for path in ("../x.py", "/x.py")]
    assert not [name for name in fetch().source.files if name.endswith("x.py")]


def test_offline_a_pulled_model_is_found_and_another_is_not(hub, tiny, monkeypatch):
    pull(fetch())
    hub.repos.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch().tensors == tiny.read().tensors
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        fetch("acme/other")


def test_a_rate_limit_among_the_headers_is_waited_out(hub, tiny, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.publish("acme/tiny", tiny.folder)
    source, hub.statuses = hub_client.resolve(parse_model_ref("acme/tiny")), [429, 429]
    assert (
        hub_client.read_range(source, "model.safetensors", 0, 8) == (tiny.folder / "model.safetensors").read_bytes()[:8]
    )


def test_a_masked_checksum_is_no_checksum_and_a_file_too_large_for_http_says_so(hub, tiny):
    hub.publish("acme/tiny", tiny.folder)
    large = {"type": "file", "path": "large.safetensors", "size": 60 * 10**9, "oid": "0" * 40}
    hub.extra_entries = [large | {"lfs": {"oid": "*" * 64, "size": large["size"], "pointerSize": 130}}]
    source = hub_client.resolve(parse_model_ref("acme/tiny"))
    assert source.files["large.safetensors"].sha256 is None
    with pytest.raises(InfrastructureError, match="only through Xet"):
        hub_client.download(source, "large.safetensors")


def test_what_a_killed_xet_download_left_is_removed_and_its_bytes_count_once(hub, tiny, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    hub.publish("acme/tiny", tiny.folder)
    source = hub_client.resolve(parse_model_ref("acme/tiny"))
    file = source.files["model.safetensors"].model_copy(update={"xet": True})
    (blobs := hub_client.repo_folder(source.name) / "blobs").mkdir(parents=True)
    (blobs / f"{file.sha256}.0a1b2c3d.incomplete").write_text("gigabytes")
    hub_client.download(source.model_copy(update={"files": {file.name: file}}), file.name)
    assert [path.name for path in blobs.iterdir()] == [file.sha256]
    counted, rates = [], {"total_bytes_completion_rate": 1, "total_transfer_bytes_completion_rate": 1}
    with XetDownloadProgressReporter(
        reconstruction_desc="a", total=9, log_level=20, name="a", tqdm_class=hub_client._bar_class(counted.append)
    ) as reporter:
        sizes = {"total_bytes": 9, "total_bytes_completed": 9, "total_transfer_bytes_completed": 7}
        reporter.update_progress(SimpleNamespace(**sizes, **rates))
    assert sum(counted) == 9
