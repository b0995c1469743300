"""The CPU's kernels for packed weights, against values that come from the plain codes."""

from dataclasses import replace

import pytest
import torch

from baton import _native
from baton.kernels import packed_cpu
from baton.kernels.activation import act_and_mul_reference
from baton.kernels.layer_options import ExpertOptions
from baton.kernels.metadata import TopK
from baton.kernels.moe import packed_fused_moe
from baton.kernels.packed_linear import dequantize, packed_linear
from tests.support.activations import CLAMPED
from tests.support.packed_weights import FORMATS, random_weight, spec_of

TOLERANCES = {torch.float32: 5e-6, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
# The outputs, and a share of 1,216 inputs.
SHAPES = {
    "whole": (104, range(1216)),  # ends inside a block, a task, a slice and a group
    "share": (56, range(200, 811)),  # begins inside a group
    "odd rows": (21, range(64)),  # which no GEMM takes
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def weight_of(name, dtype, shape="whole"):
    outputs, inputs = SHAPES[shape]
    return random_weight(spec_of(name, outputs, 1216, inputs), dtype)


def assert_close(actual, expected, factor=1):
    errors = (actual.double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < factor * TOLERANCES[actual.dtype]


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_products_are_those_of_the_dequantized_weight(instruction_set, name, dtype):
    """The counts of tokens reach every tile, several passes, and the GEMMs."""
    for shape in SHAPES:
        weight, values = weight_of(name, dtype, shape)
        bias = torch.randn(len(values)).to(dtype)
        for tokens in *range(1, 9), 17, 40, 67, 150:
            x = torch.randn(tokens, values.shape[1]).to(dtype)
            expected = x.double() @ values.T
            assert_close(packed_cpu.linear(x, weight, bias), expected + bias)
            assert_close(packed_linear(x, weight), expected)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_a_dequantized_weight_has_its_values(instruction_set, name, dtype):
    for shape in SHAPES:
        weight, values = weight_of(name, dtype, shape)
        limits = torch.finfo(dtype)
        torch.testing.assert_close(
            dequantize(weight, dtype).double(),
            values,
            rtol=limits.eps / 2 + 1e-6,
            atol=limits.tiny * limits.eps,
        )


@pytest.mark.parametrize("name", FORMATS)
def test_inputs_of_one_sign_lose_little_to_the_zero_points(instruction_set, name):
    """The kernels subtract zero_point * sum(x), which such inputs make large."""
    weight, values = weight_of(name, torch.float32)
    x = torch.rand(3, 1216) + 1
    assert_close(packed_linear(x, weight), x.double() @ values.T, factor=4)


@pytest.mark.parametrize("name", FORMATS)
def test_a_token_and_its_drafts_get_the_products_of_single_tokens(instruction_set, name):
    """In float32, where any other order of summing shows."""
    weight, _ = weight_of(name, torch.float32)
    x = torch.randn(16, 1216)
    alone = torch.cat([packed_linear(each, weight) for each in x.split(1)])
    for tokens in range(2, 17):
        assert torch.equal(packed_linear(x[:tokens], weight), alone[:tokens])


@pytest.mark.parametrize("tokens", [3, 40])
@pytest.mark.parametrize("name", ["int4-order", "mxfp4"])
def test_a_tokens_nan_reaches_all_its_outputs_and_no_others(instruction_set, name, tokens):
    weight, values = weight_of(name, torch.bfloat16, "share")
    x = torch.randn(tokens, values.shape[1]).bfloat16()
    x[1, 0] = torch.nan
    is_nan = packed_linear(x, weight).isnan()
    assert is_nan[1].all()
    assert is_nan.sum() == len(values)


class Experts:
    """Five experts with biases, whose two weights have different formats."""

    def __init__(self, name, dtype):
        self.gate_up, self._gate_up = random_weight(spec_of(name, 160, 192), dtype, experts=5)
        self.down, self._down = random_weight(spec_of("int4-order", 192, 80), dtype, experts=5)
        biases = torch.randn(5, 160).to(dtype), torch.randn(5, 192).to(dtype)
        self.options = ExpertOptions(CLAMPED, *biases)

    def run(self, x, topk, shared):
        return packed_fused_moe(x, self.gate_up, self.down, topk, shared, self.options)

    def expected(self, x, topk, shared):
        _, gate_up_bias, down_bias = self.options
        gate_up = x.double() @ self._gate_up.mT + gate_up_bias[:, None]
        outputs = act_and_mul_reference(gate_up, CLAMPED) @ self._down.mT + down_bias[:, None]
        selected = outputs[topk.ids, torch.arange(len(x))[:, None]]
        return (selected * (topk.weights * (topk.ids >= 0))[..., None]).sum(1) + shared


def random_step(tokens, dtype):
    """Returns the inputs, their experts and the shared output. An id of -1 is another rank's."""
    ids = torch.rand(tokens, 6).argsort()[:, :3].int() - 1
    x, shared = torch.randn(2, tokens, 192).to(dtype)
    return x, TopK(ids, torch.rand(tokens, 3)), shared


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["int4-order", "int8-zeros", "mxfp4"])
def test_experts_give_the_weighted_sum_of_their_outputs(instruction_set, name, dtype):
    experts = Experts(name, dtype)
    for tokens in 1, 9, 140:
        step = random_step(tokens, dtype)
        assert_close(experts.run(*step), experts.expected(*step), factor=2)


def test_a_replay_runs_the_experts_that_are_selected_then(instruction_set):
    experts, tape = Experts("nvfp4", torch.float32), _native.Tape()
    x, topk, shared = random_step(6, torch.float32)
    out = tape.record(lambda: experts.run(x, topk, shared))
    topk.ids.copy_(topk.ids.roll(1, 0))
    tape.replay()
    for token in map(slice, range(6), range(1, 7)):
        alone = experts.run(x[token], TopK(topk.ids[token], topk.weights[token]), shared[token])
        assert torch.equal(out[token], alone)

    topk.ids[0, 0] = 5
    with pytest.raises(ValueError, match="an expert is out of range"):
        tape.replay()


@pytest.mark.parametrize(
    ("name", "field", "change", "words"),
    [
        ("int4", "codes", lambda codes: codes[:-16], "other rows"),
        ("int4", "codes", lambda codes: codes[:, :-16].clone(), "too few columns"),
        ("int4", "codes", lambda codes: codes.float(), "wrong type"),
        ("int4", "codes", lambda codes: codes.T, "not contiguous"),
        ("int4", "scales", lambda scales: scales[:, :-1].clone(), "scales do not fit"),
        ("int4", "scales", lambda scales: scales.byte(), "wrong type"),
        ("int4", "spec", lambda spec: replace(spec, has_zero_points=True), "scales do not fit"),
        ("int4", "spec", lambda spec: replace(spec, group_size=8), "unsupported group size"),
        ("int4", "spec", lambda spec: replace(spec, inputs=range(1200)), "shapes differ"),
        ("nvfp4", "row_scales", lambda scales: scales[:-1], "scales do not fit"),
        ("int4-order", "order", lambda order: order[:-1], "order does not fit"),
        ("int4-order", "order", lambda order: order + 1, "names an input"),
        ("int4-order", "order", lambda order: order - 1, "names an input"),
    ],
)
def test_a_weight_that_would_be_misread_is_refused(name, field, change, words):
    weight, _ = weight_of(name, torch.float32)
    changed = weight._replace(**{field: change(getattr(weight, field))})
    with pytest.raises(ValueError, match=words):
        packed_linear(torch.zeros(1, 1216), changed)
