"""ERNIE 4.5, dense and with experts: Llama whose RoPE pairs neighbouring elements."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from baton.checkpoint.config import JsonObject
from baton.core.errors import BatonError
from baton.kernels.metadata import RoutingConfig
from baton.layers.linear import Float32, SwiGLU, empty
from baton.layers.moe import Float32Gate, MoE
from baton.models.base import NO_PREDICTOR
from baton.models.llama import Attention, Decoder, Layer, LlamaConfig
from baton.models.mtp import PREDICTION_LAYERS, MtpLayer


class ErnieConfig(LlamaConfig):
    model_types = ("ernie4_5",)

    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 18
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 2
    max_position_embeddings: PositiveInt = 131072
    head_dim: PositiveInt | None = 128
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 500_000.0
    tie_word_embeddings: bool = True
    attention_bias: bool = Field(False, validation_alias="use_bias")
    mlp_bias: bool = Field(False, validation_alias="use_bias")


class Ernie(Decoder[ErnieConfig]):
    config_type = ErnieConfig

    def attention(self, layer: int) -> Attention:
        return Attention(self.config, layer, interleaved=True)


class ErnieMoeConfig(ErnieConfig):
    model_types = ("ernie4_5_moe",)
    synonyms = (("num_experts", "moe_num_experts"), ("num_experts_per_tok", "moe_k"))

    hidden_size: PositiveInt = 2560
    intermediate_size: PositiveInt = 12288
    num_hidden_layers: PositiveInt = 28
    num_attention_heads: PositiveInt = 20
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    moe_num_experts: PositiveInt = 64
    moe_k: PositiveInt = 6
    moe_intermediate_size: PositiveInt = 1536
    moe_num_shared_experts: NonNegativeInt = 2
    moe_layer_start_index: NonNegativeInt = 1
    moe_layer_end_index: int = Field(-1, ge=-1)
    moe_layer_interval: PositiveInt = 1
    moe_norm_min: PositiveFloat = 1e-12
    num_nextn_predict_layers: NonNegativeInt | None = Field(0, validation_alias=PREDICTION_LAYERS)
    moe_gate_act: Literal["softmax"] = "softmax"
    moe_use_aux_free: Literal[True] = True
    use_bias: Literal[False] = False

    def effective_config(self) -> JsonObject:
        last, final = self.moe_layer_end_index, self.num_hidden_layers - 1
        return super().effective_config() | {
            "moe_layer_end_index": last if 0 <= last < final else final
        }

    def has_experts(self, layer: int) -> bool:
        last = self.moe_layer_end_index if self.moe_layer_end_index >= 0 else self.num_hidden_layers
        return (
            self.moe_layer_start_index <= layer <= last
            and not (layer + 1) % self.moe_layer_interval
        )


class Statics(Float32):
    def __init__(self, experts: int) -> None:
        super().__init__()
        self.e_score_correction_bias = empty(1, experts)


class ErnieMixture(MoE):
    def __init__(self, config: ErnieMoeConfig) -> None:
        gate = Float32Gate(config.hidden_size, config.moe_num_experts, bias=False)
        routing = RoutingConfig(config.moe_k, least_sum=config.moe_norm_min)
        super().__init__(gate, routing, config.moe_intermediate_size, config.moe_num_shared_experts)
        self.moe_statics = Statics(config.moe_num_experts)

    def correction(self) -> Tensor:
        return self.moe_statics.e_score_correction_bias[0]


class ErnieMoe(Decoder[ErnieMoeConfig]):
    config_type = ErnieMoeConfig
    optional_prefixes = ("mtp_",)  # the layer that predicts a second token

    def add_predictor(self) -> None:
        """Such layers are numbered on their own, so it is built like layer 0. It shares `norm`."""
        index = len(self.layers)
        if not self.config.num_nextn_predict_layers:
            raise BatonError(NO_PREDICTOR)
        layer = Layer(self.config, self.attention(index), self.feed_forward(0))
        parts = MtpLayer.around(layer, self.norm, self._cos_sin)
        self.mtp_emb_norm = nn.ModuleList([parts.token_norm])
        self.mtp_hidden_norm = nn.ModuleList([parts.hidden_norm])
        self.mtp_linear_proj = nn.ModuleList([parts.projection])
        self.mtp_block = nn.ModuleList([layer])
        self.mtp_layer, self.kv_spec = parts, self.kv_spec._replace(layers=index + 1)

    def attention(self, layer: int) -> Attention:
        return Attention(self.config, layer, interleaved=True)

    def feed_forward(self, layer: int) -> SwiGLU | MoE:
        if self.config.has_experts(layer):
            return ErnieMixture(self.config)
        return super().feed_forward(layer)
