"""The router reads an adapter's config and header in a sandbox process."""

import asyncio
import json
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import save

from baton.checkpoint.adapter_archive import AdapterArchive, archive_header
from baton.core.errors import BatonError
from baton.sandbox.protocol import CallBudget
from router.control.adapter_checker import AdapterChecker

MODULE = "base_model.model.model.layers.0.post_attention_feed_forward.down_proj"
WEIGHTS = save({f"{MODULE}.lora_{each}.weight": np.ones((2, 2), np.float32) for each in "AB"})


def test_a_costly_pattern_is_refused_and_the_next_adapter_is_checked():
    checker = AdapterChecker(CallBudget(0.5, 1 << 30))

    def check(weights=WEIGHTS, **options):
        config = json.dumps({"peft_type": "LORA", "r": 2} | options).encode()
        with closing(AdapterArchive()) as archive:
            archive.append(archive_header(len(config)) + config + weights)
            return asyncio.run(checker.check(archive))

    with pytest.raises(BatonError, match=r"0.5 s of processor time; simplify rank_pattern"):
        check(alpha_pattern={"(.*)*q_proj": 4})  # it backtracks for years
    assert check() == 2
    with pytest.raises(BatonError, match=r"cut short: it lacks part of .*lora_B"):
        check(WEIGHTS[:-1])
