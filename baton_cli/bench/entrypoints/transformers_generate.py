"""Times transformers' `generate`, one batch for each message."""

import json
import time
from functools import lru_cache
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.utils import logging

from baton.checkpoint.config import ModelConfig
from baton.core.settings import DType, LoadFormat
from baton_cli.bench.transformers_baseline import GenerateBatch
from baton_cli.launch.child_process import ParentPipe


@lru_cache(1)  # one dtype at a time, since the node's weights are in memory too
def load_baseline(checkpoint: ModelConfig, load_format: LoadFormat, dtype: DType) -> Any:
    config = AutoConfig.for_model(**json.loads(checkpoint.text))
    if load_format is LoadFormat.DUMMY:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype.value)
    else:
        model = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder, config=config, dtype=dtype.value
        )
    model.generation_config = GenerationConfig()
    model.generation_config.eos_token_id = None  # greedy, and to the full length
    return model.eval()


@torch.inference_mode()
def time_generate_s(model: Any, batch: GenerateBatch) -> float:
    token_ids = torch.tensor(batch.prompts)
    mask = torch.ones_like(token_ids)
    model(token_ids[:1, :1])  # page in memory-mapped weights before the timing
    started_s = time.perf_counter()
    answers = model.generate(token_ids, attention_mask=mask, max_new_tokens=batch.output_tokens)
    elapsed_s = time.perf_counter() - started_s
    assert answers.shape[1] == token_ids.shape[1] + batch.output_tokens
    return elapsed_s


def main(parent: ParentPipe, checkpoint: ModelConfig, load_format: LoadFormat) -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    parent.send(True)
    for batch in parent.messages(GenerateBatch):
        parent.send(time_generate_s(load_baseline(checkpoint, load_format, batch.dtype), batch))
