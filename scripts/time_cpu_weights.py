"""Times a dense model's steps on one CPU thread, with random weights in each of several formats.

Usage: python scripts/time_cpu_weights.py FOLDER

It reads only the folder's config.json. Each figure is the least CPU time of its runs, so other
processes disturb it little.
"""

import json
import sys
import time
from pathlib import Path

import torch

from baton.checkpoint.config import ModelConfig
from baton.core.kv import KVLayout
from baton.core.node import Limits
from baton.core.packed_ids import pack
from baton.core.request import Request, SamplingParams
from baton.core.settings import LoadFormat
from baton.engine.step import NewSequence, Span, Step
from baton.kernels.kv_layout import KVCache
from baton.kv_cache.block_table import NewBlocks
from baton.models.loader import load_model
from baton.worker.model_runner import ModelRunner

FORMATS = {
    "bfloat16": None,
    "INT4, groups of 128": {"quant_method": "gptq", "bits": 4, "group_size": 128},
    "INT8, groups of 128": {"quant_method": "gptq", "bits": 8, "group_size": 128},
    "NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
}
PROMPT_TOKENS, DECODE_STEPS, ROUNDS = 128, 16, 3
BLOCK_SIZE, BLOCKS = 16, 10


def make_runner(folder, quantization):
    overrides = json.dumps({"quantization_config": quantization} if quantization else {})
    config, length = ModelConfig.read(folder, overrides), BLOCK_SIZE * BLOCKS
    model = load_model(config, LoadFormat.DUMMY, length, torch.bfloat16, torch.device("cpu"))
    layout = KVLayout.of(model.kv_spec.cache_specs, BLOCK_SIZE, "bfloat16", 2)
    cache = KVCache(torch.zeros(BLOCKS * layout.block_bytes(), dtype=torch.uint8), layout)
    limits = Limits(length, 1, length, len(model.output_embeddings))
    runner = ModelRunner(model, cache, limits, None)
    runner.use_cpu_graphs()
    return runner


def time_step(runner, span, new_sequences=()):
    start = time.thread_time()
    runner.launch(Step(new_sequences, (span,))).result()
    return 1000 * (time.thread_time() - start)


def time_request(runner):
    """Returns the milliseconds of the fastest decode step, and of the prefill."""
    prompt, blocks = list(range(PROMPT_TOKENS)), (NewBlocks(0, 0, list(range(BLOCKS))),)
    request = Request(pack(prompt), 1, SamplingParams(DECODE_STEPS + 1, temperature=0))
    span = Span(0, 0, PROMPT_TOKENS, prompt, blocks, True)
    prefill_ms = time_step(runner, span, (NewSequence(0, request),))
    positions = range(PROMPT_TOKENS, PROMPT_TOKENS + DECODE_STEPS)
    return min(time_step(runner, Span(0, at, 1, [], (), True)) for at in positions), prefill_ms


def main(folder):
    torch.set_num_threads(1)
    runners = {name: make_runner(folder, each) for name, each in FORMATS.items()}
    rounds = [{name: time_request(each) for name, each in runners.items()} for _ in range(ROUNDS)]
    for name in runners:
        decode_ms, prefill_ms = map(min, zip(*(each[name] for each in rounds), strict=True))
        print(f"{name}: decode {decode_ms:.1f} ms, prefill {prefill_ms:.0f} ms")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
