"""Find a model's files: in a folder, or on the Hugging Face hub."""

from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm

from hotzone.models.errors import ModelError

_DESCRIPTION = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
_WEIGHTS = ["model*.safetensors", "gptq_model*.safetensors"]

# Behind a slow mirror, people set these to years. huggingface_hub 2 then fails to connect, with an OverflowError,
# because epoll cannot wait that long.
_LONGEST_TIMEOUT = 24 * 24 * 3600
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _LONGEST_TIMEOUT)


class _LateBar(tqdm):
    """Shows only once a download takes a while. Most starts find every file in the cache."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **(options | {"delay": 2}))


def locate(model: str, *, weights: bool) -> Path:
    """The model's folder. Without `weights`, only its config and tokenizer are downloaded."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        folder = _download(model, _DESCRIPTION + _WEIGHTS * weights)
    if not (folder / "config.json").is_file():
        raise ModelError(f"{model} has no config.json")
    return folder


def _download(model: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=_LateBar))
    except GatedRepoError as error:
        raise ModelError(f"{model} is gated: accept its licence on huggingface.co, then run `hf auth login`") from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise ModelError(f"{model} is neither a folder nor a model on huggingface.co") from error
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ModelError(f"{model} is not a folder, and cannot be downloaded: {cause}") from error
