"""Idefics3 and SmolVLM."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, cast

import torch
from pydantic import BaseModel, PositiveInt
from torch import Tensor, nn

from baton.checkpoint.config import JsonObject, ModelConfig
from baton.core.errors import BatonError
from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.layers.context import ForwardContext
from baton.layers.embedding import Embedding
from baton.layers.linear import Linear
from baton.models.base import CausalLM, Encoding, VisionLanguageModel
from baton.models.llama import Llama
from baton.models.siglip import SiglipConfig, SiglipVisionModel
from baton.multimodal.idefics3 import Idefics3Processor


class Idefics3Config(BaseModel):
    """Idefics3's config.json."""

    model_type: Literal["idefics3"] = "idefics3"
    text_config: JsonObject
    vision_config: SiglipConfig
    image_token_id: int
    scale_factor: PositiveInt = 2
    tie_word_embeddings: bool = False
    is_causal: Literal[True] | None = None


class Idefics3Connector(nn.Module):
    """Turns each square of patches into one token, by a pixel shuffle and a projection."""

    def __init__(self, vision: SiglipConfig, scale_factor: int, hidden_size: int) -> None:
        super().__init__()
        projection = Linear(vision.hidden_size * scale_factor**2, hidden_size, bias=False)
        self.modality_projection = nn.ModuleDict({"proj": projection})
        self._tokens_per_side = vision.patches_per_side // scale_factor
        self._scale_factor = scale_factor

    def forward(self, patches: Tensor) -> Tensor:
        """[tiles, patches, vision hidden] -> [tiles, tile_tokens, text hidden]"""
        tiles, side, scale = len(patches), self._tokens_per_side, self._scale_factor
        squares = patches.view(tiles, side, scale, side, scale, -1).transpose(2, 3)
        projection = cast(Linear, self.modality_projection["proj"])
        tokens = projection.forward(squares.reshape(tiles * side**2, -1))
        return tokens.view(tiles, side**2, -1)


class Idefics3Text(CausalLM):
    """The Llama language model of an Idefics3 checkpoint."""

    unused_prefixes: tuple[str, ...] = ("vision_model.", "connector.")

    def __init__(self, model_config: ModelConfig, max_len: int, device: torch.device) -> None:
        super().__init__(model_config, max_len, device)
        config = model_config.parse(Idefics3Config)
        if (family := config.text_config.get("model_type", "llama")) != "llama":
            raise BatonError(f"config.json: text_config.model_type must be llama, not {family}")
        # The head is stored outside the text model, which is built tied so that it has none.
        headless = json.dumps(config.text_config | {"tie_word_embeddings": True})
        self.text_model = Llama(replace(model_config, text=headless), max_len, device)
        self.ties_head = config.tie_word_embeddings
        self.lm_head = None if self.ties_head else Embedding(*self.embeddings.weight.shape)

    @classmethod
    def effective_config(cls, model_config: ModelConfig) -> JsonObject:
        config = model_config.parse(Idefics3Config)
        text = Llama.effective_config(replace(model_config, text=json.dumps(config.text_config)))
        return (
            config.model_dump(include={"scale_factor", "image_token_id"})
            | {f"text_config.{key}": value for key, value in text.items()}
            | {f"vision_config.{key}": value for key, value in config.vision_config}
        )

    def shard_weights(self, group: TensorParallelGroup) -> None:
        self.text_model.shard_weights(group)
        if self.lm_head:
            self.lm_head.shard_weights(group)

    @property
    def language_model(self) -> nn.Module:
        return self.text_model

    @property
    def embeddings(self) -> Embedding:
        return self.text_model.embed_tokens

    def forward(self, embeddings: Tensor, context: ForwardContext) -> Tensor:
        return self.text_model.forward(embeddings, context)


class Idefics3(Idefics3Text, VisionLanguageModel):
    """The same with its SigLIP vision encoder, which every rank keeps whole."""

    unused_prefixes = ()

    def __init__(self, model_config: ModelConfig, max_len: int, device: torch.device) -> None:
        super().__init__(model_config, max_len, device)
        config, hidden_size = model_config.parse(Idefics3Config), self.output_embeddings.shape[1]
        self.vision_model = SiglipVisionModel(config.vision_config)
        self.connector = Idefics3Connector(config.vision_config, config.scale_factor, hidden_size)
        self.num_encoder_layers = config.vision_config.num_hidden_layers
        self.processor = processor = Idefics3Processor(model_config)
        self._rescale_factor = processor.config.rescale_factor
        self._mean = torch.tensor(processor.config.image_mean, device=device)
        self._std = torch.tensor(processor.config.image_std, device=device)

    def encode(self, tiles: Sequence[Tensor]) -> Encoding:
        pixels = (torch.cat([*tiles]) * self._rescale_factor - self._mean) / self._std
        patches = yield from self.vision_model.encode(pixels.to(self.output_embeddings.dtype))
        return self.connector.forward(patches).flatten(0, 1)
