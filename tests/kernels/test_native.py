from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton.kernels.linear import linear
from baton.kernels.norm import add_rms_norm


@pytest.mark.model
def test_every_output_is_computed_once_whoever_calls():
    """Small whole numbers, so that each product is exact in bfloat16."""

    def multiply(seed):
        generator = torch.Generator().manual_seed(seed)
        for tokens in list(range(1, 70)) * 3:
            x, weight = (
                torch.randint(-1, 2, (rows, 64), generator=generator).bfloat16()
                for rows in (tokens, 8 * (1 + tokens * 7 % 50))
            )
            out = torch.full((tokens + 1, len(weight)), 99, dtype=torch.bfloat16)
            linear(x, weight, out=out[:tokens])
            assert torch.equal(out[:tokens].long(), x.long() @ weight.long().T)
            assert (out[tokens] == 99).all()

    with ThreadPoolExecutor(3) as callers:
        list(callers.map(multiply, range(3)))


@pytest.mark.parametrize(
    ("update", "words"),
    [
        (torch.zeros(8, 2).T, "not contiguous"),
        (torch.zeros(2, 8, dtype=torch.float16), "wrong type"),
        (torch.zeros(1, 8), "shapes differ"),
    ],
)
def test_a_tensor_that_would_be_misread_is_refused(update, words):
    with pytest.raises(ValueError, match=words):
        add_rms_norm(torch.zeros(2, 8), update, torch.ones(8), 1e-5)
