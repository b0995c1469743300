"""Describes a model's files as a `Checkpoint`, which nodes and routers compare."""

import json
import logging
from collections.abc import Iterator
from hashlib import sha256

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url
from pydantic import JsonValue

from baton.checkpoint import digests, files
from baton.checkpoint.config import JsonObject, ModelConfig
from baton.checkpoint.processor_files import PROCESSOR_FILES
from baton.checkpoint.weights import INDEX_FILE, SINGLE_FILE, weight_file_names
from baton.core.checkpoint import Checkpoint
from baton.core.desired_state import WeightsInfo
from baton.core.errors import BatonError
from baton.core.settings import LoadFormat
from baton.core.speculation import SpeculativeConfig, uses_mtp

log = logging.getLogger(__name__)

RANDOM_WEIGHTS = "random"  # the digest of the weights under `--load-format dummy`
_MAX_VALUE_CHARS = 64
_MAX_KEYS = 256  # of an object. A quantization config may have one for each module


def checkpoint_settings(config: ModelConfig) -> str:
    """Returns, as JSON, everything besides the weights that decides what the model computes."""
    settings: JsonObject = json.loads(config.text)
    for name in PROCESSOR_FILES:
        settings[name] = files.read(JsonObject, config.folder / name, if_missing="{}")
    if config.quant_scheme:
        settings["quantization"] = config.quant_scheme.name
    return json.dumps(dict(_flatten(settings)), sort_keys=True)


def drafter_id(
    config: ModelConfig, speculation: SpeculativeConfig | None, load_format: LoadFormat
) -> str:
    """Returns the fingerprint's `drafter`: whatever besides the model writes KV into the pool."""
    if not (speculation and speculation.model and (folder := config.draft_folder)):
        return "mtp" if uses_mtp(speculation) else ""
    digest = RANDOM_WEIGHTS if load_format is LoadFormat.DUMMY else digests.weights_digest(folder)
    settings = json.dumps(files.read(JsonObject, folder / "config.json"), sort_keys=True)
    return f"{speculation.method} {Checkpoint(digest, settings).id(WeightsInfo())}"


def find_checkpoint(model: str, config: ModelConfig) -> Checkpoint | None:
    """Identifies a router's checkpoint, from weights on disk or else from the hub's hashes.

    A router downloads no weights. Returns None if neither source is available.
    """
    try:
        return Checkpoint(digests.weights_digest(config.folder), checkpoint_settings(config))
    except BatonError as error:
        problem: Exception = error
    if config.folder.parent.name == "snapshots":
        try:
            return Checkpoint(_digest_on_hub(model, config), checkpoint_settings(config))
        except Exception as error:  # whichever HTTP library the hub's client uses
            problem = error
    log.info("this router will serve its oldest node's checkpoint: %s", problem)
    return None


def _digest_on_hub(model: str, config: ModelConfig) -> str:
    commit = config.folder.name

    def recorded(name: str) -> str:
        etag = get_hf_file_metadata(hf_hub_url(model, name, revision=commit)).etag or ""
        if not digests.SHA256.fullmatch(etag):
            raise BatonError(f"the hub records no SHA-256 for {name}")
        return etag

    try:
        return digests.combine({SINGLE_FILE: recorded(SINGLE_FILE)})
    except errors.HfHubHTTPError:
        hf_hub_download(model, INDEX_FILE, revision=commit)
        return digests.combine({name: recorded(name) for name in weight_file_names(config.folder)})


def _flatten(settings: JsonObject, prefix: str = "") -> Iterator[tuple[str, JsonValue]]:
    """Yields dotted keys. Long values are hashed, since a node sends these to every peer."""
    for name, value in settings.items():
        if isinstance(value, dict) and len(value) <= _MAX_KEYS:
            yield from _flatten(value, f"{prefix}{name}.")
        elif len(text := json.dumps(value, sort_keys=True)) > _MAX_VALUE_CHARS:
            yield prefix + name, f"sha256:{sha256(text.encode()).hexdigest()[:16]}"
        else:
            yield prefix + name, value
