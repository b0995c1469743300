"""Idefics3 and SmolVLM: a Llama that reads tiles through SigLIP."""

import json
from dataclasses import replace
from typing import Literal, cast

import torch
from pydantic import BaseModel, PositiveInt
from torch import Tensor, nn

from baton.checkpoint.config import JsonObject, ModelConfig
from baton.core.errors import BatonError
from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.layers.linear import Embedding, Linear
from baton.models.base import ForwardContext, VisionLanguageModel
from baton.models.llama import Llama
from baton.models.siglip import Siglip, SiglipConfig
from baton.multimodal.idefics3 import Idefics3Processor


class Idefics3Config(BaseModel):
    model_type: Literal["idefics3"] = "idefics3"
    text_config: JsonObject
    vision_config: SiglipConfig
    image_token_id: int
    scale_factor: PositiveInt = 2
    tie_word_embeddings: bool = False
    is_causal: Literal[True] | None = None


class Connector(nn.Module):
    """Makes one token of each square of `scale` by `scale` patches."""

    def __init__(self, vision: SiglipConfig, scale: int, size: int) -> None:
        super().__init__()
        projection = Linear(vision.hidden_size * scale**2, size, bias=False)
        self.modality_projection = nn.ModuleDict({"proj": projection})
        self._across, self._scale = vision.patches_across // scale, scale

    def forward(self, patches: Tensor) -> Tensor:
        tiles, across, scale = len(patches), self._across, self._scale
        squares = patches.view(tiles, across, scale, across, scale, -1).transpose(2, 3)
        projection = cast(Linear, self.modality_projection["proj"])
        tokens = projection.forward(squares.reshape(tiles * across**2, -1))
        return tokens.view(tiles, across**2, -1)


class Idefics3(VisionLanguageModel):
    def __init__(self, model_config: ModelConfig, max_len: int, device: torch.device) -> None:
        super().__init__()
        config, processor = (
            model_config.parse(Idefics3Config),
            Idefics3Processor.for_model(model_config),
        )
        assert processor
        if (family := config.text_config.get("model_type", "llama")) != "llama":
            raise BatonError(f"config.json: text_config.model_type must be llama, not {family}")
        headless = json.dumps(config.text_config | {"tie_word_embeddings": True})
        self.text_model = Llama(replace(model_config, text=headless), max_len, device)
        vocab_size, size = self.text_model.output_embeddings.shape
        self.ties_head = config.tie_word_embeddings
        self.lm_head = None if self.ties_head else Embedding(vocab_size, size)
        self.vision_model = Siglip(config.vision_config)
        self.connector = Connector(config.vision_config, config.scale_factor, size)
        self.kv_spec, self.processor = self.text_model.kv_spec, processor
        self._mean = torch.tensor(processor.preprocessing.image_mean, device=device)
        self._std = torch.tensor(processor.preprocessing.image_std, device=device)

    @classmethod
    def effective_config(cls, model_config: ModelConfig) -> JsonObject:
        config = model_config.parse(Idefics3Config)
        text = Llama.effective_config(replace(model_config, text=json.dumps(config.text_config)))
        return (
            config.model_dump(include={"scale_factor", "image_token_id"})
            | {f"text_config.{key}": value for key, value in text.items()}
            | {f"vision_config.{key}": value for key, value in config.vision_config}
        )

    def divide(self, group: TensorParallelGroup) -> None:
        """Each rank has the whole vision encoder."""
        self.text_model.divide(group)
        if self.lm_head:
            self.lm_head.divide(group)

    def encode(self, tiles: Tensor) -> Tensor:
        pixels = (tiles * self.processor.preprocessing.rescale_factor - self._mean) / self._std
        patches = self.vision_model.forward(pixels.to(self.output_embeddings.dtype))
        return self.connector.forward(patches)

    @property
    def embeddings(self) -> Embedding:
        return self.text_model.embed_tokens

    def forward(self, embeddings: Tensor, context: ForwardContext) -> Tensor:
        return self.text_model.forward(embeddings, context)
