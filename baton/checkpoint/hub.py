"""Finds a model's folder: on disk, in the Hugging Face cache, or by downloading it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download

from baton.checkpoint.weights import INDEX_FILE, PROCESSOR_FILES, SINGLE_FILE, weight_names
from baton.core.errors import BatonError

_OPTIONAL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    *PROCESSOR_FILES,
)


def fetch_metadata(model: str, revision: str | None) -> Path:
    """Returns the model's folder, with all but the weights: enough to tell if it can be served."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path.absolute()
    if path.exists() or model.startswith(("/", ".", "~")):
        raise BatonError(f"{model} is not a folder; give a model's folder or its Hugging Face name")
    with _explained(model, revision):
        folder = Path(hf_hub_download(model, "config.json", revision=revision)).parent
        for name in _OPTIONAL_FILES:
            _fetch_if_there(model, name, folder)
    return folder


def fetch_weights(model: str, folder: Path) -> None:
    """Completes a folder from `fetch_metadata`. Only safetensors are taken: pickles run code."""
    if Path(model).expanduser().is_dir():
        return
    with _explained(model, None):
        if not _fetch_if_there(model, SINGLE_FILE, folder):
            _fetch_if_there(model, INDEX_FILE, folder)
            for name in weight_names(folder):
                hf_hub_download(model, name, revision=folder.name)


def _fetch_if_there(model: str, name: str, folder: Path) -> bool:
    try:
        # A snapshot's folder is named after its commit, so all its files come from that one.
        hf_hub_download(model, name, revision=folder.name)
    except errors.RemoteEntryNotFoundError:
        return False
    except errors.LocalEntryNotFoundError as error:
        if _status(error) not in (None, 404):  # offline, or a mirror's way to say the same
            raise
        return False
    return True


def _status(error: BaseException) -> int | None:
    response = getattr(error.__cause__, "response", None)
    return getattr(response, "status_code", None)


@contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
    name = json.dumps(model, ensure_ascii=False)
    unknown = f"there is no folder or Hugging Face model {name}; if it is private, set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError as error:
        raise BatonError(
            f"{name} is gated; accept its terms at huggingface.co/{model} and set HF_TOKEN"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise BatonError(unknown) from error
    except errors.RevisionNotFoundError as error:
        raise BatonError(f"{name} has no revision {revision}") from error
    except errors.RemoteEntryNotFoundError as error:
        raise BatonError(f"{name} lacks config.json, or a file that it lists") from error
    except errors.LocalEntryNotFoundError as error:
        if constants.HF_HUB_OFFLINE:
            problem = "is not in the Hugging Face cache, and HF_HUB_OFFLINE is set"
        elif status := _status(error):
            problem = f"was refused by the hub (HTTP {status}); check the name and HF_TOKEN"
        else:
            problem = "is not in the Hugging Face cache, and the hub cannot be reached"
        raise BatonError(f"{name} {problem}") from error
    except BatonError:
        raise
    except Exception as error:  # the disk, or whichever HTTP library the hub client uses
        raise BatonError(f"could not download {name}: {error}") from error
