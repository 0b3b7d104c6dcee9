"""Fetching from the Hugging Face Hub into its usual cache, with failures put plainly."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus
from pathlib import Path

from gpuready.model.errors import ModelError, Unavailable
from gpuready.model.weights import INDEX, SINGLE, Tensor, Weights, parse_header, weight_files

_TIMEOUT = 20
_CONNECTIONS = 8
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX,
)


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def cached_snapshot(name: str) -> Path | None:
    """The folder, named for its commit, of what the cache holds of the model's main branch."""
    repository = cache_folder() / f"models--{name.replace('/', '--')}"
    try:
        snapshot = repository / "snapshots" / (repository / "refs/main").read_text().strip()
    except OSError:
        return None
    return snapshot if (snapshot / "config.json").exists() else None


def fetch_description(name: str) -> tuple[Path, Weights]:
    """Download the small files, and read the weights' headers without downloading them."""
    with _plain_errors(name):
        from huggingface_hub import HfApi, hf_hub_download
        from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

        api = HfApi()
        info = api.model_info(name, files_metadata=True, timeout=_TIMEOUT)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        if "config.json" not in sizes:
            raise Unavailable(
                f"{name} has no config.json, so it is not a transformers model",
                "name the original model rather than a GGUF or an adapter",
            )
        disable_progress_bars()
        try:
            # A model's own code is run only under model.trust_remote_code.
            wanted = [*_SMALL_FILES, *(file for file in sizes if file.endswith(".py"))]
            fetched = [hf_hub_download(name, file) for file in wanted if file in sizes]
        finally:
            enable_progress_bars()
        folder = Path(fetched[0]).parent
        if SINGLE not in sizes and INDEX not in sizes:
            pickled = {f: size for f, size in sizes.items() if f.startswith("pytorch_model")}
            return folder, Weights({}, pickled)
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


@contextlib.contextmanager
def _plain_errors(name: str) -> Iterator[None]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors

    try:
        yield
    except ModelError:
        raise
    except errors.GatedRepoError as error:
        raise Unavailable(
            f"{name} is gated, and this machine's token does not open it",
            f"accept its licence at https://huggingface.co/{name}, then run `hf auth login`",
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise Unavailable(
            f"{name} is neither a folder nor a model on the Hub",
            "correct the name; for a private model, run `hf auth login`",
        ) from error
    except Exception as error:  # the Hub's client, and so its exceptions, differ between releases
        if isinstance(error, OSError) and error.filename:
            raise
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"HTTP {status}" if status else type(error).__name__
        raise Unavailable(
            f"cannot fetch {name} from the Hub ({cause})",
            "check the name, the network and HF_ENDPOINT, or name a local folder",
        ) from error
