"""DeepSeek-V3's experts and latent cache, through a hand-off."""

import pytest

from tests.support.checkpoints import TINY_DEEPSEEK, write_random
from tests.support.engine import DEVICES
from tests.support.reference import Reference, random_prompts
from tests.support.server import Server, tokens

pytestmark = pytest.mark.model

FLAGS = "--dtype float32 --max-num-batched-tokens 32 --max-num-seqs 4 --max-model-len 256"


@pytest.mark.parametrize("device", DEVICES)
def test_a_latent_cache_is_sent_once_and_the_answer_is_transformers(tmp_path, device):
    folder, [prompt] = write_random(tmp_path, "deepseek_v3", **TINY_DEEPSEEK), random_prompts([70])
    flags = f"{FLAGS} --prefill 1 --decode 1 --num-gpu-blocks-override 64 --device {device}"
    with Server(folder, flags) as server:
        answer = server.complete(prompt, max_tokens=12, logprobs=0)
        [attempt] = server.attempts(answer)
    Reference(folder).assert_greedy(prompt, tokens(answer))
    latent = TINY_DEEPSEEK["kv_lora_rank"] + TINY_DEEPSEEK["qk_rope_head_dim"]
    assert attempt["sent_bytes"] == 80 * 3 * latent * 4  # whole blocks of three layers
