"""Maps the `architectures` entry of a config.json to the family that implements it."""

from baton.core.errors import BatonError
from baton.models.base import CausalLM
from baton.models.deepseek_v3 import DeepseekV3
from baton.models.ernie import Ernie, ErnieMoe
from baton.models.idefics3 import Idefics3
from baton.models.llama import Llama
from baton.models.mistral import Mistral
from baton.models.qwen2 import Qwen2
from baton.models.qwen3 import Qwen3
from baton.models.qwen3_moe import Qwen3Moe

FAMILIES: dict[str, type[CausalLM]] = {
    "DeepseekV3ForCausalLM": DeepseekV3,
    "Ernie4_5ForCausalLM": Ernie,
    "Ernie4_5_ForCausalLM": Ernie,
    "Ernie4_5_MoeForCausalLM": ErnieMoe,
    "Idefics3ForConditionalGeneration": Idefics3,
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3Moe,
}


def family_of(architecture: str) -> type[CausalLM]:
    if architecture not in FAMILIES:
        raise BatonError(
            f"the architecture {architecture} is not supported; these are: {', '.join(FAMILIES)}"
        )
    return FAMILIES[architecture]
