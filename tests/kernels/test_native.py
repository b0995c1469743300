from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton import _native
from baton.checkpoint.config import ModelConfig
from baton.core.settings import Device, DType
from baton.kernels.linear import linear
from baton.kernels.norm import add_rms_norm
from baton.worker.device_selection import choose_dtype
from tests.support.checkpoints import write_random


@pytest.mark.model
def test_every_output_is_computed_once_whoever_calls(instruction_set):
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tokens", [1, 4, 7, 16, 37])
def test_a_product_is_summed_in_float32_and_rounded_once(instruction_set, dtype, tokens):
    """Whole numbers, whose sums are exact in float32 and often tie between two 16-bit values."""
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randint(-15, 16, shape).to(dtype) for shape in ((tokens, 1600), (104, 1600), (104,))
    )
    out = x.new_empty(tokens, 104)
    _native.linear(*map(torch.to_dlpack, (out, x, weight, bias)))
    assert torch.equal(out, (x.long() @ weight.long().T + bias.long()).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tokens", [2, 20])
@pytest.mark.parametrize("bits", [-1, 0x7FFF_FFFF], ids=["negative", "positive"])
def test_a_tokens_nan_reaches_all_its_outputs_and_no_others(instruction_set, dtype, tokens, bits):
    x, weight = torch.randn(tokens, 64).to(dtype), torch.randn(56, 64).to(dtype)
    words = torch.tensor([bits], dtype=torch.int32)
    x[-1, 5] = words.view(dtype)[-1]  # with every bit of its mantissa set
    out = linear(x, weight)
    assert out[-1].isnan().all()
    assert out[:-1].isfinite().all()


@pytest.mark.parametrize("tokens", range(2, 7))
def test_a_token_and_its_drafts_get_the_products_of_single_tokens(instruction_set, tokens):
    """In float32, where any other order of summing shows."""
    x, weight = torch.randn(tokens, 576), torch.randn(104, 576)

    def multiply(x):
        out = x.new_empty(len(x), 104)
        _native.linear(*map(torch.to_dlpack, (out, x, weight)), None)
        return out

    assert torch.equal(multiply(x), torch.cat([multiply(each) for each in x.split(1)]))


@pytest.mark.parametrize("group", [1, 3, 4, 12])
@pytest.mark.parametrize(("window", "softcap"), [(0, 0.0), (34, 0.0), (20, 5.0), (99, 5.0)])
def test_a_token_and_its_drafts_get_the_attention_of_single_tokens(
    instruction_set, group, window, softcap
):
    """The spans cross from one tile of keys into the next, and out of the window of 34."""
    cache, queries = torch.randn(3, 2, 2, 16, 32), torch.randn(6, 2 * group, 32)

    def attend(first, end):
        out = torch.empty_like(queries[first:end])
        places = ([[2, 0, 1]], [0], [0, end - first], [30 + end])
        places = [torch.tensor(each, dtype=torch.int32) for each in places]
        buffers = map(torch.to_dlpack, (out, queries[first:end], cache, *places))
        _native.paged_attention(*buffers, 0.2, window, softcap, None)
        return out

    alone = torch.cat([attend(token, token + 1) for token in range(6)])
    for size in range(2, 7):
        assert torch.equal(attend(0, size), alone[:size])


def test_an_instruction_set_that_the_processor_lacks_is_refused():
    with pytest.raises(ValueError, match=r"no instruction set 'mmx'; select one of \['baseline'"):
        _native.select_instruction_set("mmx")
    assert _native.instruction_set() == _native.instruction_sets()[-1]


@pytest.mark.model
@pytest.mark.parametrize(
    ("family", "stored", "expected"),
    [
        ("llama", "bfloat16", DType.BFLOAT16),
        ("llama", "float16", DType.FLOAT32),
        ("llama", "float32", DType.FLOAT32),
        ("deepseek_v3", "bfloat16", DType.FLOAT32),
    ],
)
def test_auto_with_avx2_rounds_no_weight(tmp_path, monkeypatch, family, stored, expected):
    monkeypatch.setattr(_native, "instruction_set", lambda: "avx2")
    config = ModelConfig.read(write_random(tmp_path, family), f'{{"dtype": "{stored}"}}')
    assert choose_dtype(DType.AUTO, Device.CPU, config) is expected
    assert choose_dtype(DType.FLOAT32, Device.CPU, config) is DType.FLOAT32
