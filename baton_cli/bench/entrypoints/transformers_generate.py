"""Times transformers' `generate`, one batch for each message."""

import json
import time
from functools import lru_cache
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.utils import logging

from baton.core.settings import DType, LoadFormat
from baton_cli.bench.specs import GenerateSpec, GenerateTurn
from baton_cli.launch.child_process import ParentPipe, run_child


@lru_cache(1)  # the node's copy of the weights is in memory too
def _load(spec: GenerateSpec, dtype: DType) -> Any:
    config = AutoConfig.for_model(**json.loads(spec.config.text))
    if spec.load_format is LoadFormat.DUMMY:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype.value)
    else:
        model = AutoModelForCausalLM.from_pretrained(
            spec.config.folder, config=config, dtype=dtype.value
        )
    model.generation_config = GenerationConfig()
    model.generation_config.eos_token_id = None  # greedy, and to the full length
    return model.eval()


@torch.inference_mode()
def _time_s(model: Any, prompts: list[list[int]], output_tokens: int) -> float:
    token_ids = torch.tensor(prompts)
    mask = torch.ones_like(token_ids)
    model(token_ids[:1, :1])  # weights that are mapped from a file come in as they are first read
    started_s = time.perf_counter()
    answers = model.generate(token_ids, attention_mask=mask, max_new_tokens=output_tokens)
    elapsed_s = time.perf_counter() - started_s
    assert answers.shape[1] == token_ids.shape[1] + output_tokens
    return elapsed_s


def main(parent: ParentPipe) -> None:
    spec = parent.receive(GenerateSpec)
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    parent.send(True)
    for turn in parent.messages(GenerateTurn):
        parent.send(_time_s(_load(spec, turn.dtype), turn.prompts, turn.output_tokens))


if __name__ == "__main__":
    run_child(main)
