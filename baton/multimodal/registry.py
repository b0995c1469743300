"""Maps the `architectures` entry of a config.json to the processor of its images and videos."""

from pydantic import BaseModel

from baton.checkpoint.config import ModelConfig
from baton.core.settings import ModelImpl
from baton.multimodal.idefics3 import Idefics3Processor
from baton.multimodal.processor import MultiModalProcessor

PROCESSORS: dict[str, type[MultiModalProcessor]] = {
    "Idefics3ForConditionalGeneration": Idefics3Processor,
}


class _ModelKeys(BaseModel):
    language_model_only: bool = False


def reads_media(config: ModelConfig) -> bool:
    """Whether the model is served with its vision encoder."""
    return (
        config.architecture in PROCESSORS
        and config.model_impl is not ModelImpl.TRANSFORMERS
        and not config.parse(_ModelKeys).language_model_only
    )


def processor_for(config: ModelConfig) -> MultiModalProcessor | None:
    """Returns the model's processor, or None if it reads only text."""
    return PROCESSORS[config.architecture](config) if reads_media(config) else None
