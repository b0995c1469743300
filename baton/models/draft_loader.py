"""Builds and loads the draft model that `--speculative-config` names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.core.settings import LoadFormat
from baton.core.speculation import SpeculativeConfig
from baton.models.base import CausalLM, DraftModel, VisionLanguageModel
from baton.models.loader import build_on_meta, load_model


def build_draft_on_meta(
    model: CausalLM, config: ModelConfig, speculation: SpeculativeConfig | None, max_len: int
) -> DraftModel | None:
    """Returns the draft model with no memory for its weights. Raises unless it suits `model`."""
    if not (speculation and speculation.model and (folder := config.draft_folder)):
        return None
    with _naming_the_draft_model(folder):
        draft = build_on_meta(ModelConfig.read(folder), max_len, torch.device("cpu"))
        if isinstance(draft, VisionLanguageModel) or draft.kv_spec.is_latent:
            raise BatonError("it must be a text model without latent attention")
        _check_vocabulary(draft.vocab_size, model)
        return DraftModel(draft, draft.kv_spec)


def load_draft_model(
    model: CausalLM,
    config: ModelConfig,
    speculation: SpeculativeConfig | None,
    load_format: LoadFormat,
    max_len: int,
) -> DraftModel | None:
    """Returns the draft model, if there is one, on the device and in the dtype of `model`."""
    if not (build_draft_on_meta(model, config, speculation, max_len) and config.draft_folder):
        return None
    folder, like = config.draft_folder, model.output_embeddings
    with _naming_the_draft_model(folder):
        draft = load_model(ModelConfig.read(folder), load_format, max_len, like.dtype, like.device)
        return DraftModel(draft, draft.kv_spec)


def _check_vocabulary(vocab_size: int, model: CausalLM) -> None:
    if vocab_size != model.vocab_size:
        raise BatonError(
            f"its vocab_size is {vocab_size:,}, and the model's is {model.vocab_size:,}; choose a "
            "draft model with the model's tokenizer"
        )


@contextmanager
def _naming_the_draft_model(folder: Path) -> Iterator[None]:
    try:
        yield
    except BatonError as error:
        raise BatonError(f"--speculative-config: the draft model in {folder}: {error}") from error
