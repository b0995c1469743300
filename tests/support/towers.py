"""Writes tiny checkpoints of the families with towers, and runs them through transformers.

transformers' video processors need torchvision, which `make test-hybrids` provides.
"""

import json
from copy import deepcopy
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageFont
from tokenizers import Tokenizer
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.utils import is_torchvision_available
from transformers.video_utils import VideoMetadata

from router.api.openai.schemas.generation import ChatBody
from tests.support.checkpoints import END, write_random, write_tokenizer
from tests.support.multimodal import data_url, messages, noise, video
from tests.support.variants import TABLE

COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
FONT_FILE = "font.ttf"


def needs_torchvision(test):
    reason = "transformers' video processors need torchvision, and 5.17 lays out Qwen's differently"
    is_old = transformers.__version__.startswith("5.17.")
    skip = pytest.mark.skipif(is_old or not is_torchvision_available(), reason=reason)
    return pytest.mark.hybrids(skip(test))


def pixel_range(fewest, most, side=8):
    """Returns a `size` for this many tokens."""
    return {"size": {"shortest_edge": fewest * side**2, "longest_edge": most * side**2}}


class Family(NamedTuple):
    """What a checkpoint has for media, besides its weights."""

    processor_class: str
    tokens: dict[str, str]  # by their names in the tokenizer
    markers: tuple[str, str]  # that its template writes for an image and for a video
    image: dict  # preprocessor_config.json
    video: dict | None


GRID = COLOURS | {"patch_size": 4}
QWEN_2_5 = Family(
    "Qwen2_5_VLProcessor",
    {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    tuple(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")),
    GRID | pixel_range(4, 40) | {"image_processor_type": "Qwen2VLImageProcessor"},
    GRID
    | pixel_range(4, 12)
    | {"video_processor_type": "Qwen2VLVideoProcessor", "do_sample_frames": True, "fps": 2},
)
QWEN_3 = QWEN_2_5._replace(
    processor_class="Qwen3VLProcessor",
    video=GRID | pixel_range(4, 100) | {"video_processor_type": "Qwen3VLVideoProcessor"},
)
ERNIE = Family(
    "Ernie4_5_VLMoeProcessor",
    {
        f"{kind}{part}_token": f"<|{kind}{part or '_placeholder'}|>".upper()
        for kind in ("image", "video")
        for part in ("", "_start", "_end")
    },
    tuple(f"<|{each}_START|><|{each}_PLACEHOLDER|><|{each}_END|>" for each in ("IMAGE", "VIDEO")),
    GRID | pixel_range(4, 40) | {"image_processor_type": "Ernie4_5_VLMoeImageProcessor"},
    GRID
    | pixel_range(4, 12)
    | {"video_processor_type": "Ernie4_5_VLMoeVideoProcessor", "min_frames": 2, "max_frames": 7}
    | {"draw_on_frames": True, "font": FONT_FILE},
)
GEMMA_3 = Family(
    "Gemma3Processor",
    {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    },
    ("<start_of_image>", ""),
    COLOURS | {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
    None,
)
# By row of the table of variants.
TOWERS = {
    "qwen3-vl": QWEN_3,
    "qwen3-vl-moe": QWEN_3,
    "qwen3.5": QWEN_3,
    "qwen3.5-moe": QWEN_3,
    "qwen2.5-vl": QWEN_2_5,
    "gemma3-vision": GEMMA_3,
    "ernie-vl": ERNIE,
}
GEMMA_TILE_TOKENS = 16  # more than a window's


def write_processor(folder, family):
    """Adds a family's special tokens, its chat template and its processor's files."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(family.tokens.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(
        "{% for message in messages %}{% if message.content is string %}{{ message.content }}"
        "{% else %}{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
        f"{{% elif part.type == 'image' %}}{family.markers[0]}{{% else %}}{family.markers[1]}"
        "{% endif %}{% endfor %}{% endif %}:{% endfor %}"
    )
    tokens = {"eos_token": "<end>", "tokenizer_class": "PreTrainedTokenizerFast"} | family.tokens
    processor = {"processor_class": family.processor_class}
    for name, content in {
        "tokenizer_config": tokens,
        "preprocessor_config": family.image | processor,
        "video_preprocessor_config": family.video,
        "processor_config": family is GEMMA_3 and {"image_seq_length": GEMMA_TILE_TOKENS},
    }.items():
        if content:
            (folder / f"{name}.json").write_text(json.dumps(content))
    if family.video and "font" in family.video:
        (folder / FONT_FILE).write_bytes(ImageFont.load_default(10).font_bytes)
    return folder


def write_tower(folder, name, **changes):
    """Writes a row of the table as a checkpoint that reads media. A token has 8 x 8 pixels."""
    model_type, options = deepcopy(TABLE[name])
    if name == "qwen3.5-moe":  # its row has no tower
        dense = deepcopy(TABLE["qwen3.5"][1])
        options["rope_parameters"] = dense["rope_parameters"]
        options["wrapper"] = dense["wrapper"] | {"model_type": "qwen3_5_moe"}
    family, wrapper = TOWERS[name], options["wrapper"]
    wrapper |= {f"{token}_id": number for number, token in enumerate(family.tokens, END + 1)}
    if "out_hidden_size" in wrapper["vision_config"] and "hidden_size" in changes:
        wrapper["vision_config"]["out_hidden_size"] = changes["hidden_size"]
    if family is GEMMA_3:
        wrapper["mm_tokens_per_image"] = GEMMA_TILE_TOKENS
        wrapper["vision_config"] |= {"image_size": 32, "patch_size": 4, "num_hidden_layers": 2}
    write_random(folder, model_type, **options | changes)
    return write_processor(write_tokenizer(folder), family)


class Clip(NamedTuple):
    """A video of noise."""

    num_frames: int = 13
    fps: int = 4
    width: int = 32
    height: int = 24

    @property
    def frames(self):
        return [noise(seed, self.width, self.height) for seed in range(self.num_frames)]

    @property
    def part(self):
        return {"type": "video_url", "video_url": {"url": data_url(video(self.frames, self.fps))}}


def chat_body(*parts, **fields):
    parts = (part.part if isinstance(part, Clip) else part for part in parts)
    return ChatBody.parse(json.dumps({"messages": messages(*parts), **fields}).encode())


class TowerReference:
    """transformers' processor and model for a checkpoint from `write_tower`."""

    def __init__(self, folder):
        self._folder = folder

    @cached_property
    def model(self):
        return AutoModelForImageTextToText.from_pretrained(self._folder, dtype=torch.float32)

    @cached_property
    def images(self):
        return AutoImageProcessor.from_pretrained(self._folder, backend="pil")

    @cached_property
    def processor(self):
        """It resizes images with Pillow, and takes videos only if there is torchvision."""
        if is_torchvision_available():
            processor = transformers.AutoProcessor.from_pretrained(self._folder)
            processor.image_processor = self.images
            return processor
        stored = json.loads((self._folder / "preprocessor_config.json").read_text())
        kind = getattr(transformers, stored["processor_class"])
        options = {"image_seq_length": GEMMA_TILE_TOKENS} if "Gemma" in kind.__name__ else {}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kind, "check_argument_for_proper_class", lambda *_: None)
            tokenizer = AutoTokenizer.from_pretrained(self._folder)
            return kind(self.images, tokenizer, chat_template=tokenizer.chat_template, **options)

    def inputs(self, *parts, **video_options):
        """Processes a message of texts, images and clips."""
        kinds = {Clip: "video", str: "text"}
        content = [{"type": kinds.get(type(part), "image"), "text": part} for part in parts]
        text = self.processor.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], tokenize=False
        )
        media = {}
        if images := [part for part in parts if isinstance(part, Image.Image)]:
            media["images"] = images
        if clips := [part for part in parts if isinstance(part, Clip)]:
            media["videos"] = [np.stack(clip.frames) for clip in clips]
            metadata = [VideoMetadata(clip.num_frames, clip.fps) for clip in clips]
            media["videos_kwargs"] = {"video_metadata": metadata, **video_options}
        return self.processor(text=text, return_tensors="pt", **media)

    @torch.inference_mode()
    def assert_same(self, inputs, prompt, answer, logprobs, allowed=range(END + 1)):
        """Checks the prompt's tokens, and that the answer is greedy with these logprobs.

        The answer must have no placeholder, which transformers would take for part of an image.
        """
        assert list(prompt) == inputs["input_ids"][0].tolist()
        arguments = {key: value for key, value in inputs.items() if torch.is_tensor(value)}
        arguments["input_ids"] = torch.tensor([[*prompt, *answer[:-1]]])
        del arguments["attention_mask"]
        for key in (key for key in arguments if key.endswith("type_ids")):
            arguments[key] = torch.nn.functional.pad(arguments[key], (0, len(answer) - 1))
        self.model.model.rope_deltas = None
        scores = self.model(**arguments).logits[0, -len(answer) :].log_softmax(-1)
        assert logprobs == pytest.approx(scores[range(len(answer)), answer].tolist(), abs=3e-4)
        assert logprobs == pytest.approx(scores[:, allowed].max(-1).values.tolist(), abs=1e-3)


class Asker:
    """Sends messages through a router's inputs to an engine, and compares with transformers."""

    def __init__(self, frontend, reference):
        self.frontend, self.reference = frontend, reference

    def prepare(self, parts, max_tokens=4):
        """Returns a request, whose answer is greedy among the tokens of text, and its files."""
        config = self.frontend.model.config
        bias = dict.fromkeys(range(END + 1, config.vocab_size), -100)
        fields = {"temperature": 0, "logprobs": True, "ignore_eos": True, "logit_bias": bias}
        prepared = self.frontend.prepare(chat_body(*parts, max_tokens=max_tokens, **fields), 256)
        return prepared.requests[0], prepared.files

    def request(self, engine, parts, max_tokens=4):
        request, files = self.prepare(parts, max_tokens)
        engine.files |= files
        return request

    def check(self, parts, request, answer):
        logprobs = [token.logprobs.chosen for token in answer.tokens]
        inputs = self.reference.inputs(*parts)
        self.reference.assert_same(inputs, request.token_ids, answer.ids, logprobs)

    def __call__(self, engine, *prompts, max_tokens=4, **options):
        """Runs the prompts together, and returns their answers."""
        requests = [self.request(engine, parts, max_tokens) for parts in prompts]
        answers = engine.run(*requests, **options)
        for each in zip(prompts, requests, answers, strict=True):
            self.check(*each)
        return answers
