"""The one module that speaks to the Hugging Face hub."""

import functools
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import huggingface_hub as hf
from filelock import FileLock
from huggingface_hub import constants, errors
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff  # type: ignore[attr-defined]
from tqdm import tqdm

from dropgate import paths
from dropgate.checkpoint.source import ModelRef, Source, SourceFile, list_folder, stays_inside
from dropgate.errors import InfrastructureError, InputError, TransientError
from dropgate.runtime.damage import read_stored
from dropgate.runtime.progress import Advance
from dropgate.runtime.values import fingerprint

TIMEOUT_S = 60
COMMIT = re.compile(r"[0-9a-f]{40}")
SHA256 = re.compile(r"[0-9a-f]{64}")
"""The hub masks checksums in a gated repo that may not be read."""


class Head(NamedTuple):
    repo: str
    commit: str
    changed_s: float


def resolve(model_ref: ModelRef) -> Source:
    """Pin the repo to a commit and list its files."""
    if constants.HF_HUB_OFFLINE:
        return _resolve_offline(model_ref)
    with _explained(model_ref.name, model_ref.revision):
        info, tree = _listed(model_ref.name, model_ref.revision)
    files = {
        entry.path: SourceFile(
            name=entry.path,
            size_bytes=entry.size,
            sha256=entry.lfs.sha256 if entry.lfs and SHA256.fullmatch(entry.lfs.sha256) else None,
            xet=bool(entry.xet_hash),
            blob=entry.blob_id,
        )
        for entry in tree
        if isinstance(entry, RepoFile) and stays_inside(entry.path)
    }
    card = vars(info.card_data) if info.card_data else {}
    source = Source(name=model_ref.name, commit=info.sha, files=files, gated=bool(info.gated)).with_card(card)
    for revision in (model_ref.revision, info.sha):
        paths.write_atomically(_listing_path(model_ref.name, revision), source.model_dump_json())
    return source


def _listed(repo: str, revision: str | None) -> tuple[hf.ModelInfo, list[Any]]:
    """Mirrors often leave sizes out of the model's info, but not out of its tree. Some list only branches, though they
    send files by commit: the branch's tree is then the commit's, if the branch stood there before and after."""
    api = hf.HfApi()
    info_at = functools.partial(api.model_info, repo, timeout=TIMEOUT_S)
    try:
        info = info_at(revision=revision)
        return info, list(api.list_repo_tree(repo, revision=info.sha, recursive=True))
    except errors.HfHubHTTPError as error:
        if error.response.status_code != 404 or isinstance(error, errors.RepositoryNotFoundError):
            raise
        branch = None if revision and COMMIT.fullmatch(revision) else revision
        info = info_at(revision=branch)
        if revision not in (branch, info.sha):
            raise
    tree = list(api.list_repo_tree(repo, revision=branch, recursive=True))
    if info_at(revision=branch).sha != info.sha:
        raise TransientError(f"{repo} changed while its files were being listed.")
    return info, tree


def heads(author: str) -> list[Head]:
    """Every model repo of an author. The hub's client follows the pages."""
    with _explained(f"{author}/*"):
        listed = list(hf.HfApi().list_models(author=author, expand=["sha", "lastModified"]))
    return [Head(m.id, m.sha, m.last_modified.timestamp() if m.last_modified else 0) for m in listed if m.sha]


def account() -> str | None:
    """Whose token is set, if one is."""
    if constants.HF_HUB_OFFLINE or not hf.get_token():
        return None
    try:
        return str(hf.HfApi().whoami()["name"])
    except (httpx2.HTTPError, OSError) as error:
        said = (
            f"HTTP {error.response.status_code}" if isinstance(error, errors.HfHubHTTPError) else type(error).__name__
        )
        raise InputError(f"The hub did not accept the token ({said}).", "Check HF_TOKEN.") from None


def snapshot_folder(name: str, commit: str) -> Path:
    return repo_folder(name) / "snapshots" / commit


def _in_snapshot(source: Source, name: str) -> bool:
    return (snapshot_folder(source.name, str(source.commit)) / name).exists()


def read_range(source: Source, name: str, start: int, length: int) -> bytes:
    url = hf.hf_hub_url(source.name, name, revision=source.commit)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
    # A large repo has hundreds of headers, enough to meet the rate limit, which this waits out.
    patient = http_stream_backoff(
        "GET", url, headers=headers, timeout=TIMEOUT_S, retry_on_exceptions=(), retry_on_status_codes=429
    )
    with _explained(source.name), patient as response:
        hf_raise_for_status(response)
        skip = 0 if response.status_code == 206 else start  # A server may ignore the range.
        data = bytearray()
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) >= skip + length:
                break
    if len(data) < skip + length:
        raise TransientError(f"The hub sent only part of {name}'s header.")
    return bytes(data[skip : skip + length])


def download(source: Source, name: str, advance: Advance | None = None, *, again: bool = False) -> Path:
    """Into the hub's cache, where vLLM and transformers would put it."""
    file = source.files[name]
    bar = _bar_class(advance)
    if not _by_xet(file) and file.size_bytes > constants.MAX_HTTP_DOWNLOAD_SIZE and bytes_missing(source, name):
        fix = "Unset HF_HUB_DISABLE_XET, and use a hub or mirror that has Xet."
        raise InfrastructureError(f"{name} is over 50 GB, which the hub sends only through Xet.", fix)
    with _explained(source.name):
        if file.sha256 and not again and not _by_xet(file):
            _download_resumably(source, file, bar)
        elif file.sha256:
            _drop_leftovers(source, file)
        try:
            found = hf.hf_hub_download(source.name, name, revision=source.commit, force_download=again, tqdm_class=bar)
        except RuntimeError as error:  # Xet's own, for a network or a disk that failed.
            raise OSError(str(error)) from error
    return Path(found)


def bytes_missing(source: Source, name: str) -> int:
    file = source.files[name]
    if _in_snapshot(source, name) or _blob(source, file).exists():
        return 0
    partial = _blob(source, file).with_suffix(".partial")
    return max(file.size_bytes - (partial.stat().st_size if partial.exists() and not _by_xet(file) else 0), 0)


def _by_xet(file: SourceFile) -> bool:
    return file.xet and not constants.HF_HUB_DISABLE_XET


def _lock(blob: Path) -> FileLock:
    """The one that the hub's client holds while it fetches that file."""
    return FileLock(Path(constants.HF_HUB_CACHE, ".locks", blob.parents[1].name, f"{blob.name}.lock"))


def _drop_leftovers(source: Source, file: SourceFile) -> None:
    """A killed download leaves gigabytes under a name of its own, which the hub's client never looks at again."""
    blob = _blob(source, file)
    with _lock(blob):
        for leftover in (*blob.parent.glob(f"{blob.name}.*incomplete"), blob.with_suffix(".partial")):
            leftover.unlink(missing_ok=True)


def _download_resumably(source: Source, file: SourceFile, bar: Any) -> None:
    """The hub's client drops a partial file when its process ends. This keeps it, and hands over a finished blob."""
    blob = _blob(source, file)
    if blob.exists() or _in_snapshot(source, file.name):
        return
    partial = blob.with_suffix(".partial")
    blob.parent.mkdir(parents=True, exist_ok=True)
    with _lock(blob):
        if blob.exists():
            return
        if partial.exists() and partial.stat().st_size > file.size_bytes:
            partial.unlink()
        with partial.open("ab") as output:
            url = hf.hf_hub_url(source.name, file.name, revision=source.commit)
            size = file.size_bytes
            http_get(
                url, output, resume_size=output.tell(), headers=build_hf_headers(), expected_size=size, tqdm_class=bar
            )
        partial.replace(blob)


def _bar_class(advance: Advance | None) -> Any:
    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *_: Any, **options: Any) -> None:
            super().__init__(total=options.get("total"), file=io.StringIO(), disable=True)

        def update(self, n: float | None = 1) -> None:
            if advance:
                advance(int(n or 0))

        def update_transfer(self, *_: Any, **__: Any) -> None:
            """Without these, Xet makes a second bar for the bytes on the wire, and all would count twice."""

        set_transfer_postfix_str = update_transfer

    return Bar


def repo_folder(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))


def _blob(source: Source, file: SourceFile) -> Path:
    return repo_folder(source.name) / "blobs" / Path(file.sha256 or "unknown").name


def _listing_path(name: str, revision: str | None) -> Path:
    return paths.cache("listings") / f"{fingerprint(constants.ENDPOINT, name, revision or 'main')}.json"


def _resolve_offline(model_ref: ModelRef) -> Source:
    if listed := read_stored(_listing_path(model_ref.name, model_ref.revision), Source):
        return listed
    config = hf.try_to_load_from_cache(model_ref.name, "config.json", revision=model_ref.revision)
    files = list_folder(Path(config).parent) if isinstance(config, str) else {}
    if not any(name.endswith(".safetensors") for name in files):
        raise InputError(f"HF_HUB_OFFLINE is set, and {model_ref.name} is not in the hub's cache.", "Unset it.")
    return Source(name=model_ref.name, commit=Path(str(config)).parent.name, files=files)


@contextmanager
def _explained(repo: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise InputError(f"{repo} is not a valid repo name: {error}") from None
    except (httpx2.HTTPError, OSError) as error:
        cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
        raise _explain(cause, repo, revision) from error


def _explain(error: BaseException, repo: str, revision: str | None) -> Exception:
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{repo} is gated.", f"Accept its terms at {constants.ENDPOINT}/{repo}, and set HF_TOKEN to that account's."
        )
    if status == 404 and revision and not isinstance(error, errors.RepositoryNotFoundError):
        return InputError(f"{repo} has no revision {revision!r}.")
    if status in (401, 403, 404) and not isinstance(error, errors.RemoteEntryNotFoundError):
        return InputError(
            f"The hub has no model or folder {repo} that you may read (HTTP {status}).",
            "Check the name; a private repo needs HF_TOKEN.",
        )
    if constants.HF_HUB_OFFLINE:
        return InfrastructureError(f"HF_HUB_OFFLINE is set, and files of {repo} are not in the cache.", "Unset it.")
    if (isinstance(error, OSError) and error.filename) or getattr(error, "errno", None) == 28:
        return InfrastructureError(f"Cannot write to the hub's cache: {error}.", "Free space there, or move HF_HOME.")
    what = f"HTTP {status}" if status else f"{type(error).__name__}: {str(error)[:200]}"
    return TransientError(f"The hub failed while serving {repo} ({what}).", "Run the same command again; it resumes.")
