"""Makes up a chat about an image, which no cache has seen."""

from base64 import b64encode
from collections.abc import Sequence
from io import BytesIO

import numpy as np
from PIL import Image

_GRAIN_PIXELS = 8  # with this much detail, a JPEG is about as large as a photograph's


def image_chat(seed: Sequence[int], side: int) -> list[dict[str, object]]:
    """Returns a message with a square JPEG in a `data:` URL, and a short question."""
    grains = max(side // _GRAIN_PIXELS, 1)
    noise = np.random.default_rng(seed).integers(256, size=(grains, grains, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((side, side)).save(file := BytesIO(), "JPEG", quality=90)
    url = f"data:image/jpeg;base64,{b64encode(file.getvalue()).decode()}"
    image = {"type": "image_url", "image_url": {"url": url}}
    return [
        {"role": "user", "content": [image, {"type": "text", "text": "What is in this image?"}]}
    ]
