"""Maps the `architectures` entry of a config.json to the processor of its images and videos."""

from pydantic import BaseModel

from baton.checkpoint.config import ModelConfig
from baton.checkpoint.processor_files import has_image_processor
from baton.core.settings import ModelImpl
from baton.multimodal.ernie_vl import ErnieVLProcessor
from baton.multimodal.gemma3 import Gemma3Processor
from baton.multimodal.idefics3 import Idefics3Processor
from baton.multimodal.processor import MultiModalProcessor
from baton.multimodal.qwen_vl import Qwen2_5VLProcessor, Qwen3VLProcessor

PROCESSORS: dict[str, type[MultiModalProcessor]] = {
    "Ernie4_5_VLMoeForConditionalGeneration": ErnieVLProcessor,
    "Ernie4_5_VL_MoeForConditionalGeneration": ErnieVLProcessor,
    "Gemma3ForConditionalGeneration": Gemma3Processor,
    "Idefics3ForConditionalGeneration": Idefics3Processor,
    "Qwen2_5_VLForConditionalGeneration": Qwen2_5VLProcessor,
    "Qwen3_5ForConditionalGeneration": Qwen3VLProcessor,
    "Qwen3_5MoeForConditionalGeneration": Qwen3VLProcessor,
    "Qwen3VLForConditionalGeneration": Qwen3VLProcessor,
    "Qwen3VLMoeForConditionalGeneration": Qwen3VLProcessor,
}


class _ModelKeys(BaseModel):
    language_model_only: bool = False


def reads_media(config: ModelConfig) -> bool:
    """Whether the model is served with its vision encoder, which needs an image processor."""
    return (
        config.architecture in PROCESSORS
        and config.model_impl is not ModelImpl.TRANSFORMERS
        and not config.parse(_ModelKeys).language_model_only
        and has_image_processor(config.folder)
    )


def takes_content_parts(config: ModelConfig) -> bool:
    """Whether the chat template gets each message's content as a list of parts."""
    kind = PROCESSORS.get(config.architecture)
    return kind is not None and (kind.template_needs_parts or reads_media(config))


def processor_for(config: ModelConfig) -> MultiModalProcessor | None:
    """Returns the model's processor, or None if it reads only text."""
    return PROCESSORS[config.architecture](config) if reads_media(config) else None
