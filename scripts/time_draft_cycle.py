"""Prints what a cycle of three `eagle3` drafts and their check costs, in plain steps.

Usage: python scripts/time_draft_cycle.py MODEL

Only the model's config is read. The weights are random, so this measures no acceptance.
"""

import json
import statistics
import sys
import tempfile
import time
from collections import deque
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import torch

from baton.checkpoint import hub
from baton.checkpoint.config import ModelConfig
from baton.core.kv import Fingerprint
from baton.core.node import Limits
from baton.core.packed_ids import pack
from baton.core.request import Request, SamplingParams
from baton.core.settings import DType, EngineSettings, LoadFormat
from baton.core.speculation import MAX_DRAFT_STEP_TOKENS, SpeculativeConfig
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Sequence
from baton.engine.speculation.policy import SpeculationPolicy
from baton.engine.speculation.speculator import Speculator
from baton.kernels.kv_layout import KVCache
from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.manager import KVCacheManager
from baton.models.base import CausalLM
from baton.models.draft_loader import load_draft_model
from baton.models.loader import load_model
from baton.worker.memory_profile import kv_layout_of
from baton.worker.model_runner import ModelRunner

PROMPT_TOKENS, OUTPUT_TOKENS, MAX_MODEL_LEN, BLOCKS = 1024, 128, 2048, 256
DRAFTS, DRAFT_VOCAB_SIZE = 3, 32_000
EAGLE3 = SpeculativeConfig(method="eagle3", model="random", num_speculative_tokens=DRAFTS)
SHAPE_KEYS = "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads"


class NoBackOff(SpeculationPolicy):
    def should_draft(self) -> bool:
        return True


def write_draft_config(model_folder: Path, folder: Path) -> None:
    """Describes an EAGLE-3 model that has one layer of the model's width."""
    config = json.loads((model_folder / "config.json").read_text())
    draft = {key: config[key] for key in [*SHAPE_KEYS.split(), "head_dim"] if key in config} | {
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": 1,
        "max_position_embeddings": MAX_MODEL_LEN,
        "draft_vocab_size": min(DRAFT_VOCAB_SIZE, config["vocab_size"]),
    }
    (folder / "config.json").write_text(json.dumps(draft))


def median_step_s(model: CausalLM, speculation: SpeculativeConfig | None) -> float:
    """Generates one answer, and returns the median time between the ends of its steps."""
    device = model.output_embeddings.device
    settings = EngineSettings(dtype=DType.BFLOAT16, speculative_config=speculation)
    limits = Limits(MAX_MODEL_LEN, 16, PROMPT_TOKENS, model.vocab_size)
    layout = kv_layout_of(model.kv_spec, settings, model.draft_model)
    pool = torch.zeros(BLOCKS * layout.block_bytes(), dtype=torch.uint8, device=device)
    runner = ModelRunner(model, KVCache(pool, layout), limits, None, settings)
    if device.type == "cuda":
        runner.capture_graphs(lazily=True)

    manager = KVCacheManager(Fingerprint("", layout), BlockPool(BLOCKS), (), False)
    speculator = Speculator(speculation, MAX_DRAFT_STEP_TOKENS, NoBackOff())
    scheduler = Scheduler(manager, limits, speculator)
    prompt = pack(index % model.vocab_size for index in range(PROMPT_TOKENS))
    sequence = Sequence(Request(prompt, PROMPT_TOKENS, SamplingParams(OUTPUT_TOKENS)))
    scheduler.add(sequence, scheduler.reserve(sequence))

    launched, ends = deque(), []
    while not scheduler.is_idle:
        while step := scheduler.schedule():
            launched.append((step, runner.launch(step)))
        step, pending = launched.popleft()
        scheduler.finish(step, pending.result(), pending.timing())
        ends.append((time.perf_counter(), len(step.spans[0].drafts)))
    runner.destroy_graphs()
    wanted = DRAFTS if speculation else 0
    return statistics.median(
        end_s - start_s for (start_s, _), (end_s, drafts) in pairwise(ends) if drafts == wanted
    )


def main(name: str) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    config = ModelConfig.read(hub.fetch_metadata(name, None))
    model = load_model(config, LoadFormat.DUMMY, MAX_MODEL_LEN, torch.bfloat16, device)
    plain_s = median_step_s(model, None)
    with tempfile.TemporaryDirectory() as folder:
        write_draft_config(config.folder, Path(folder))
        config = replace(config, draft_folder=Path(folder))
        model.draft_model = load_draft_model(model, config, EAGLE3, LoadFormat.DUMMY, MAX_MODEL_LEN)
    cycle_s = median_step_s(model, EAGLE3)
    print(f"batch 1 after {PROMPT_TOKENS:,} tokens, bfloat16, {device.type}")
    print(f"plain step: {plain_s * 1000:.3f} ms")
    print(f"cycle of {DRAFTS} drafts and their check: {cycle_s * 1000:.3f} ms")
    print(f"ratio: {cycle_s / plain_s:.3f}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
