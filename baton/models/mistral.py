"""Mistral: Llama, as long as no request outgrows the sliding window."""

import torch
from pydantic import PositiveInt

from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.models.llama import Decoder, LlamaConfig


class MistralConfig(LlamaConfig):
    sliding_window: PositiveInt | None = 4096


class Mistral(Decoder[MistralConfig]):
    config_type = MistralConfig

    def __init__(self, model_config: ModelConfig, max_len: int, device: torch.device) -> None:
        super().__init__(model_config, max_len, device)
        if (window := self.config.sliding_window) and window < max_len:
            raise BatonError(
                f"config.json: sliding_window is {window:,}, less than the model length of "
                f"{max_len:,}, and Baton's attention does not slide; pass --max-model-len {window}"
            )
