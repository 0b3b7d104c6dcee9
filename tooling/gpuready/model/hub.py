"""Fetching from the Hugging Face Hub into its usual cache, with failures put plainly."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Literal

from gpuready.base.errors import UserError
from gpuready.model.errors import IsAdapter, Unavailable
from gpuready.model.weights import (
    INDEX,
    PICKLED,
    PICKLED_INDEX,
    SINGLE,
    Tensor,
    Weights,
    parse_header,
    pickled_files,
    read_json,
    weight_files,
)

ADAPTER_CONFIG = "adapter_config.json"
_TIMEOUT = 20
_CONNECTIONS = 8
_MOST_SIBLINGS = 50_000  # beyond which that list may be incomplete
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    INDEX,
    PICKLED_INDEX,
)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class HubError(UserError):
    """For a model, each of these becomes `Unavailable`."""


class Gated(HubError):
    pass


class Missing(HubError):
    pass


class Unreachable(HubError):
    """The Hub gave no answer, so nothing is known against what was asked for."""


class NotFetched(Unreachable):
    """We were told not to use the network."""

    def __init__(self, name: str):
        super().__init__(f"{name} is in no local cache", "run the command again with the network")


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def cached_snapshot(name: str, revision: str | None = None) -> Path | None:
    """The folder, named for its commit, of what the cache holds of that revision."""
    from huggingface_hub import try_to_load_from_cache

    with _plain_errors(name):
        config = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def fetch_description(name: str, revision: str | None = None) -> tuple[Path, Weights]:
    """Download the small files, and read the weights' headers without downloading them."""
    with _plain_errors(name, revision=revision), _no_progress_bars():
        from huggingface_hub import HfApi, hf_hub_download

        download = partial(hf_hub_download, name, revision=revision)
        info = HfApi().model_info(name, revision=revision, files_metadata=True, timeout=_TIMEOUT)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        whole = "config.json" in sizes and sizes.keys() & {SINGLE, INDEX, PICKLED, PICKLED_INDEX}
        if ADAPTER_CONFIG in sizes and not whole:
            raise IsAdapter(name, read_json(Path(download(ADAPTER_CONFIG))))
        if "config.json" not in sizes:
            raise Unavailable(
                f"{name} has no config.json, so it is not a transformers model",
                "name the original model rather than a GGUF",
            )
        # A model's own code is run only under model.trust_remote_code.
        wanted = [*_SMALL_FILES, *(file for file in sizes if file.endswith(".py"))]
        fetched = [download(file) for file in wanted if file in sizes]
        folder = Path(fetched[0]).parent
        if SINGLE not in sizes and INDEX not in sizes:
            files = [PICKLED] if PICKLED in sizes else [file.name for file in pickled_files(folder)]
            if missing := [file for file in files if file not in sizes]:
                raise Unavailable(f"{name} lacks its shard {missing[0]}", "name another model")
            return folder, Weights({}, {file: sizes[file] for file in files})
        files = [SINGLE] if SINGLE in sizes else [file.name for file in weight_files(folder)]

        def header(file: str) -> dict[str, Tensor]:
            return parse_header(file, partial(fetch_range, name, folder.name, file), file)

        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            headers = dict(zip(files, pool.map(header, files), strict=True))
    tensors = {key: tensor for found in headers.values() for key, tensor in found.items()}
    # From the headers, since not every mirror lists sizes.
    ends = {file: max(tensor.end for tensor in found.values()) for file, found in headers.items()}
    return folder, Weights(tensors, ends)


def fetch_range(name: str, commit: str, file: str, start: int, end: int) -> bytes:
    """Part of a model's file, without downloading the rest."""
    with _plain_errors(name):
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            hf_raise_for_status,
        )

        headers = {**build_hf_headers(), "range": f"bytes={start}-{end - 1}"}
        url = hf_hub_url(name, file, revision=commit)
        response = get_session().get(url, headers=headers, timeout=_TIMEOUT)
        hf_raise_for_status(response)
    whole = response.status_code != HTTPStatus.PARTIAL_CONTENT  # a mirror may ignore the range
    return response.content[start:end] if whole else response.content


def fetch_weights(name: str, commit: str, weights: Weights) -> None:
    with _plain_errors(name):
        from huggingface_hub import hf_hub_download

        for file in weights.file_sizes:
            hf_hub_download(name, file, revision=commit)


def list_dataset(name: str, revision: str | None) -> tuple[str, dict[str, int]]:
    """The commit, and the size of each file."""
    with _plain_errors(name, "dataset", revision):
        from huggingface_hub.hf_api import HfApi, RepoFile

        info = HfApi().dataset_info(name, revision=revision, files_metadata=True, timeout=_TIMEOUT)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        if len(sizes) >= _MOST_SIBLINGS:
            tree = HfApi().list_repo_tree(
                name, recursive=True, revision=info.sha, repo_type="dataset"
            )
            sizes = {file.path: file.size for file in tree if isinstance(file, RepoFile)}
        return str(info.sha), sizes


def cached_dataset_file(name: str, commit: str, file: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(name, file, revision=commit, repo_type="dataset")
    return Path(found) if isinstance(found, str) else None


def fetch_dataset_file(name: str, commit: str, file: str) -> Path:
    quiet = contextlib.nullcontext() if sys.stderr.isatty() else _no_progress_bars()
    with _plain_errors(name, "dataset"), quiet:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(name, file, repo_type="dataset", revision=commit))


@contextlib.contextmanager
def _no_progress_bars() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()


@contextlib.contextmanager
def _plain_errors(
    name: str, kind: Literal["model", "dataset"] = "model", revision: str | None = None
) -> Iterator[None]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the Hub's client, and so its exceptions, differ between releases
        failure = _explain(error, name, kind, revision)
        raise (Unavailable(failure.message, failure.fix) if kind == "model" else failure) from error


def _explain(error: Exception, name: str, kind: str, revision: str | None) -> UserError:
    from huggingface_hub import constants, errors

    # The client wraps what went wrong, and reports a refusal as a file missing from its cache.
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    statuses = (getattr(getattr(cause, "response", None), "status_code", None) for cause in causes)
    status = next(filter(None, statuses), None)
    page = f"https://huggingface.co/{'datasets/' * (kind == 'dataset')}{name}"

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if reason := next(filter(None, map(_lack_of_space, causes)), None):
        return HubError(
            f"{name} does not fit in {cache_folder()}: {reason}",
            "free some space there, or set HF_HOME to a folder on a larger disk",
        )
    if isinstance(error, OSError) and error.filename:
        return UserError.from_os_error(error)
    if status == HTTPStatus.FORBIDDEN and any("fine-grained" in str(cause) for cause in causes):
        return Gated(
            f"{name} is gated, and this machine's fine-grained token may not read gated"
            " repositories",
            "at https://huggingface.co/settings/tokens, give the token read access to public gated"
            " repositories, or log in with a read token",
        )
    if caused_by(errors.GatedRepoError):
        return Gated(
            f"{name} is gated, and this machine's token does not open it",
            f"accept its licence at {page}, then run `hf auth login`",
        )
    if caused_by(errors.RevisionNotFoundError):
        return Missing(
            f"{name} has no revision {revision or 'main'}",
            f"name a branch, tag or commit of {page}",
        )
    if caused_by(errors.RepositoryNotFoundError, errors.HFValidationError):
        local = "a folder" if kind == "model" else "a path here"
        return Missing(
            f"{name} is neither {local} nor a {kind} on the Hub",
            f"correct the name; for a private {kind}, run `hf auth login`",
        )
    if status == HTTPStatus.UNAUTHORIZED:
        return HubError(
            f"the Hub rejects this machine's token for {name} (HTTP 401)",
            "correct or unset HF_TOKEN, or run `hf auth login`",
        )
    if status == HTTPStatus.FORBIDDEN:
        return HubError(
            f"the Hub forbids this machine to read {name} (HTTP 403)",
            "if it is gated, a fine-grained token needs read access to gated repositories;"
            " otherwise check the name, any proxy and HF_ENDPOINT",
        )
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return Unreachable(
            f"the Hub has had too many requests from this address to give {name} (HTTP 429)",
            "wait a few minutes, or run `hf auth login`, which has a higher limit",
        )
    if constants.HF_HUB_OFFLINE:
        return Unreachable(
            f"{name} has not been fetched, and this machine is set to be offline",
            "unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE, or name a local copy",
        )
    reason = f"HTTP {status}" if status else type(error).__name__
    return Unreachable(
        f"cannot fetch {name} from the Hub ({reason})",
        "check the name, the network and HF_ENDPOINT, or name a local copy",
    )


def _lack_of_space(error: BaseException) -> str | None:
    """The Xet downloader is written in Rust, and gives the error's number only in its text."""
    for number in _DISK_FULL:
        if getattr(error, "errno", None) == number or f"(os error {number})" in str(error):
            return os.strerror(number).lower()
    return None
