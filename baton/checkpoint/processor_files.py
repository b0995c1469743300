"""Finds the files that say how a model's images and videos are preprocessed."""

from pathlib import Path
from typing import Literal

from baton.checkpoint import files
from baton.checkpoint.files import JsonObject
from baton.core.errors import BatonError

IMAGE_FILE = "preprocessor_config.json"
VIDEO_FILE = "video_preprocessor_config.json"
PROCESSOR_FILE = "processor_config.json"  # transformers 5 keeps the other two inside it
PROCESSOR_FILES = IMAGE_FILE, VIDEO_FILE, PROCESSOR_FILE


def has_image_processor(folder: Path) -> bool:
    return (folder / IMAGE_FILE).exists() or _nested(folder, "image") is not None


def processor_settings(
    folder: Path, modality: Literal["image", "video"]
) -> tuple[Path, JsonObject]:
    """Returns a processor's settings, and the file that transformers would take them from."""
    if (nested := _nested(folder, modality)) is not None:
        return folder / PROCESSOR_FILE, nested
    has_own_file = modality == "video" and (folder / VIDEO_FILE).exists()
    path = folder / (VIDEO_FILE if has_own_file else IMAGE_FILE)
    if modality == "video" and not path.exists():
        return processor_settings(folder, "image")
    return path, files.read(JsonObject, path)


def font_file_name(folder: Path) -> str | None:
    """Returns the file of the font in which a video's frames get their times, if there is one."""
    path, settings = processor_settings(folder, "video")
    if not isinstance(name := settings.get("font"), str) or settings.get("draw_on_frames") is False:
        return None
    if Path(name).name != name:
        raise BatonError(f"{path}: font is {name!r}; it must name a file in the model's folder")
    return name


def _nested(folder: Path, modality: str) -> JsonObject | None:
    stored = files.read(JsonObject, folder / PROCESSOR_FILE, if_missing="{}")
    nested = stored.get(f"{modality}_processor")
    return nested if isinstance(nested, dict) else None
