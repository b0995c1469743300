"""Makes a tiny SmolVLM, images and videos, and runs them through transformers."""

import base64
import json
from fractions import Fraction
from io import BytesIO

import av
import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer
from transformers import AutoProcessor, Idefics3Config, Idefics3ForConditionalGeneration

from tests.support.checkpoints import END, VOCAB, write_tokenizer
from tests.support.reference import TIE

REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TILE_TOKENS = 16
PLACEHOLDER = END + 1  # transformers would take one in an answer for part of an image
TAGS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
TAGS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endfor %}"
)


def write_vision_model(folder):
    """Writes a model that splits an image into up to 2 x 2 tiles of 32 pixels, and a global one."""
    text = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": VOCAB}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 4}
    config = Idefics3Config(
        text_config={"model_type": "llama", "eos_token_id": END, **text},
        vision_config=vision,
        image_token_id=PLACEHOLDER,
        pad_token_id=None,
    )
    torch.manual_seed(0)
    model = Idefics3ForConditionalGeneration(config)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.data.normal_(0, 1.5 * weight[0].numel() ** -0.5)
        else:
            weight.data.normal_(1.0 if "norm" in name and "weight" in name else 0.0, 0.2)
    model.save_pretrained(folder)

    tokenizer = Tokenizer.from_file(str(write_tokenizer(folder) / "tokenizer.json"))
    tokenizer.add_special_tokens(TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    colours = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
    for name, content in {
        "tokenizer_config": {"eos_token": "<end>", "tokenizer_class": "PreTrainedTokenizerFast"},
        "preprocessor_config": {"image_processor_type": "Idefics3ImageProcessor"} | sizes | colours,
        "processor_config": {"processor_class": "Idefics3Processor", "image_seq_len": TILE_TOKENS},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def noise(seed, width=50, height=40):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def saved(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def video(frames, rate, kind="mov", codec="png", pixels="rgb24", times_ms=()):
    """Encodes the frames, by default without loss and at the rate that the file states."""
    with av.open(file := BytesIO(), "w", kind) as container:
        stream = container.add_stream(codec, rate)
        (stream.width, stream.height), stream.pix_fmt = frames[0].size, pixels
        frames = [*map(av.VideoFrame.from_image, frames)]
        for frame, time_ms in zip(frames, times_ms, strict=False):
            frame.pts, frame.time_base = time_ms, Fraction(1, 1000)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return file.getvalue()


def data_url(data):
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def messages(*parts):
    """Returns a user message made of texts, images, and content parts as the API takes them."""

    def as_part(part):
        if isinstance(part, Image.Image):
            return {"type": "image_url", "image_url": {"url": data_url(saved(part))}}
        return {"type": "text", "text": part} if isinstance(part, str) else part

    return [{"role": "user", "content": list(map(as_part, parts))}]


class VisionReference:
    """transformers' processor and model for a vision-language checkpoint."""

    def __init__(self, model):
        self.processor = AutoProcessor.from_pretrained(model)
        self._model = Idefics3ForConditionalGeneration.from_pretrained(model, dtype=torch.float32)

    def inputs(self, *parts, **options):
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in parts
        ]
        chat = [{"role": "user", "content": content}]
        text = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        images = [part for part in parts if not isinstance(part, str)]
        return self.processor(images=images or None, text=text, return_tensors="pt", **options)

    @torch.inference_mode()
    def assert_same(self, inputs, prompt, answer, logprobs, is_greedy=True):
        """Checks the prompt's tokens and each answer token's logprob against transformers'."""
        assert list(prompt) == inputs["input_ids"][0].tolist()
        tokens = torch.tensor([[*prompt, *answer[:-1]]])
        logits = self._model(tokens, pixel_values=inputs.get("pixel_values")).logits
        scores = logits[0, -len(answer) :].log_softmax(-1)
        assert logprobs == pytest.approx(scores[range(len(answer)), answer].tolist(), abs=TIE)
        assert not is_greedy or logprobs == pytest.approx(scores.max(-1).values.tolist(), abs=TIE)
