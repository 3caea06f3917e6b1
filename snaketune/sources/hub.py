"""Calls to the Hugging Face Hub: retried when it falters, explained when it refuses."""

import errno
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import disable_progress_bars

from snaketune.errors import UserError
from snaketune.retries import Result, TransientError, retry
from snaketune.weights.side_files import tokenizer_files

Listing = dict[str, dict[str, Any]]
"""Each file's `size` and `hash`: SHA-256 for a large file, git's SHA-1 for a small one."""

ATTEMPTS = 6
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


@dataclass(frozen=True)
class Repo:
    id: str
    type: str
    revision: str

    def __str__(self) -> str:
        return f"the Hub {'data set' if self.type == 'dataset' else 'model'} {self.id}"

    @property
    def cache(self) -> Path:
        folder = repo_folder_name(repo_id=self.id, repo_type=self.type)
        return Path(constants.HF_HUB_CACHE) / folder

    @property
    def snapshot(self) -> Path:
        return self.cache / "snapshots" / self.revision


def is_offline() -> bool:
    return constants.HF_HUB_OFFLINE


def resolve(repo: Repo) -> tuple[Repo, Listing]:
    """The repository at the commit that its revision names now, and its files."""
    if is_offline():
        return _resolve_from_cache(repo)
    api = huggingface_hub.HfApi()

    def ask() -> tuple[Repo, Listing]:
        info = api.repo_info(repo.id, repo_type=repo.type, revision=repo.revision, timeout=30)
        pinned = Repo(repo.id, repo.type, str(info.sha))
        tree = api.list_repo_tree(repo.id, recursive=True, revision=info.sha, repo_type=repo.type)
        return pinned, {
            file.path: {"size": file.size, "hash": file.lfs.sha256 if file.lfs else file.blob_id}
            for file in tree
            if isinstance(file, huggingface_hub.RepoFile)
        }

    return with_retries(repo, "the file list", ask)


def cached_names(repo: Repo) -> list[str] | None:
    """All files of a commit, cached or not, if a download has left their list in the cache."""
    try:
        tree = huggingface_hub.get_cached_repo_tree(
            repo.id, repo_type=repo.type, revision=repo.revision
        )
    except errors.CachedRepoTreeNotFoundError:
        return None
    return [file.path for file in tree]


def read_file(repo: Repo, name: str) -> bytes:
    if (repo.snapshot / name).exists():
        return (repo.snapshot / name).read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        return with_retries(repo, name, lambda: fetch(repo, name, Path(folder))).read_bytes()


def cache_tokenizer(model_id: str) -> Path:
    """A folder in the Hub cache that holds the model's tokenizer, without a lock or a store."""
    repo, listing = resolve(Repo(model_id, "model", "main"))
    for name in tokenizer_files(listing):
        if not (repo.snapshot / name).exists():
            get = partial(huggingface_hub.hf_hub_download, repo.id, name, revision=repo.revision)
            with_retries(repo, name, get)
    return repo.snapshot


def fetch(repo: Repo, name: str, folder: Path, afresh: bool = False) -> Path:
    disable_progress_bars()
    path = huggingface_hub.hf_hub_download(
        repo.id,
        name,
        repo_type=repo.type,
        revision=repo.revision,
        local_dir=folder,
        force_download=afresh,
    )
    return Path(path)


def with_retries(repo: Repo, what: str, call: Callable[[], Result]) -> Result:
    def attempt() -> Result:
        try:
            return call()
        except errors.HFValidationError:
            raise UserError(f"'{repo.id}' is neither a path that exists nor a Hub id.") from None
        except (OSError, errors.HTTPError, RuntimeError, ValueError) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES):
                raise
            if refusal := _refusal(repo, what, error):
                raise UserError(refusal) from None
            raise TransientError(_without_secrets(error)) from None

    try:
        return retry(attempt, f"Getting {what}", ATTEMPTS)
    except TransientError as error:
        raise UserError(
            f"Could not get {what} of {repo}: {error}\n"
            "Finished files are kept: run the same command again. Without internet, "
            "name a local folder, or set HF_HUB_OFFLINE=1 to use the Hub cache."
        ) from None


def _refusal(repo: Repo, what: str, error: BaseException) -> str | None:
    """The message for an error that another try would not fix."""
    if is_offline():
        return f"{what} of {repo} is not in the Hub cache, and HF_HUB_OFFLINE is set."
    # For a file, the library wraps the Hub's answer in an error of its own.
    if not isinstance(error, errors.HfHubHTTPError) and error.__cause__:
        error = error.__cause__
    if not isinstance(error, errors.HfHubHTTPError):
        return None
    if isinstance(error, errors.GatedRepoError):
        page = f"https://huggingface.co/{'datasets/' if repo.type == 'dataset' else ''}{repo.id}"
        return f"Access to {repo} is gated. Accept its terms at {page}, then {_LOG_IN}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"There is no revision '{repo.revision}' of {repo}. Check `revision`."
    status = error.response.status_code
    if status in (401, 403, 404):
        return (
            f"'{repo.id}' is no path here, and the Hub answers {status} for {what}. "
            f"Check the spelling. If the repository is private, {_LOG_IN}."
        )
    return None


def _without_secrets(error: BaseException) -> str:
    """An error's first line, without the token or the query of a signed address."""
    text = (str(error).strip().splitlines() or [type(error).__name__])[0]
    if token := huggingface_hub.get_token():
        text = text.replace(token, "***")
    return re.sub(r"\?[^\s'\"]+", "", text).rstrip(".")


def _resolve_from_cache(repo: Repo) -> tuple[Repo, Listing]:
    reference = repo.cache / "refs" / repo.revision
    commit = reference.read_text().strip() if reference.is_file() else repo.revision
    pinned = Repo(repo.id, repo.type, commit)
    # The cache names each file's content by the Hub's hash.
    files = {
        str(path.relative_to(pinned.snapshot)): {
            "size": path.stat().st_size,
            "hash": path.readlink().name,
        }
        for path in pinned.snapshot.rglob("*")
        if path.is_symlink() and path.is_file()
    }
    if not files:
        raise UserError(
            f"'{repo.id}' is no path here and is not in the Hub cache at revision "
            f"'{repo.revision}', and HF_HUB_OFFLINE is set. Unset it for one run."
        )
    return pinned, files
