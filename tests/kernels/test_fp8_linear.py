import pytest
import torch

from baton.kernels import fp8_linear, moe
from baton.kernels.fp8_types import E4M3, Fp8Weight
from baton.kernels.metadata import TopK
from tests.support.fp8_weights import by_token, rounded


@pytest.fixture
def backend(backend, monkeypatch):
    """The interpreter takes the GPU's path for 16 bits."""
    if not backend.package.endswith("cuda"):
        return backend
    monkeypatch.setattr(fp8_linear, "rounds", lambda x: True)
    return backend._replace(dtype=torch.float16)


def matrix(backend, *shape, width=None, rounds_inputs=True):
    """Returns it, and what it stands for. Its scales differ widely."""
    width, inputs = width or shape[-1], shape[-1]
    data = (100 * torch.randn(shape)).clamp(-448, 448).to(E4M3)
    scales = (0.1 + torch.rand(*shape[:-1], -(-inputs // width))) / (50 * inputs**0.5)
    meant = data.double() * scales[..., torch.arange(inputs) // width]
    on_device = data.to(backend.device), scales.mT.contiguous().to(backend.device)
    return Fp8Weight(*on_device, width, rounds_inputs), meant


def as_read(x, like):
    """What a product makes of its inputs."""
    x = x.cpu().double()
    return by_token(x) if fp8_linear.rounds(like) else x


def assert_close(backend, actual, expected, if_rounded):
    if fp8_linear.rounds(actual):
        assert ((actual.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < if_rounded
    else:
        backend.assert_close(actual, expected)


def compare(backend, tokens, outputs, inputs, width, rounds_inputs):
    weight, meant = matrix(backend, outputs, inputs, width=width, rounds_inputs=rounds_inputs)
    x = backend.random(tokens, inputs) * (0.2 + 5 * backend.random(tokens, 1).abs())
    bias = backend.random(outputs) if tokens % 2 else None
    read = as_read(x, x) if rounds_inputs else x.cpu().double()
    expected = read @ meant.T + (0 if bias is None else bias.cpu())
    # Rounding the inputs, or leaving that out, would change the result by 0.025.
    assert_close(backend, fp8_linear.fp8_linear(x, weight, bias), expected, 0.012)


ROUNDING = pytest.mark.parametrize("rounds_inputs", [True, False], ids=["rounded", "weight-only"])


@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "width"),
    [
        (1, 40, 512, None),  # folded
        (13, 70, 256, 128),
        (6, 37, 200, None),
        (40, 48, 168, 32),
        (131, 144, 320, 128),
        (130, 32, 64, None),
    ],
)
@ROUNDING
def test_a_product_equals_that_of_the_dequantized_weights(
    backend, tokens, outputs, inputs, width, rounds_inputs
):
    compare(backend, tokens, outputs, inputs, width, rounds_inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [None, 128])
@pytest.mark.parametrize("tokens", [1, 32, 101, 2501])
@ROUNDING
def test_a_product_of_a_real_size(backend, tokens, width, rounds_inputs):
    if backend.device != "cuda" or backend.dtype is not torch.bfloat16:
        pytest.skip("only the GPU's usual dtype is worth this size")
    compare(backend, tokens, 1024, 14336, width, rounds_inputs)


@pytest.mark.parametrize("tokens", [1, 100])
def test_the_cpu_reads_every_e4m3_exactly(tokens):
    numbers = torch.arange(256, dtype=torch.uint8).view(E4M3).float().nan_to_num()
    weight = Fp8Weight(numbers.diag().to(E4M3), torch.ones(1, 256), 256)
    assert torch.equal(fp8_linear.fp8_linear(torch.ones(tokens, 256), weight)[0], numbers)


def test_a_norm_and_a_gate_make_a_products_inputs(backend):
    residual, update, gain = backend.random(3, 72), backend.random(3, 72), backend.random(72)
    weight, meant = matrix(backend, 16, 72)
    total = residual + update
    normed = torch.rms_norm(total.cpu().double(), [72], gain.cpu().double(), 1e-5)
    out = fp8_linear.fp8_linear(fp8_linear.add_rms_norm(residual, update, gain, 1e-5), weight)
    assert torch.equal(residual, total)
    assert_close(backend, out, as_read(normed, out) @ meant.T, 0.012)

    gated = torch.nn.functional.silu(residual.double()) * update
    out = fp8_linear.fp8_linear(fp8_linear.silu_mul(torch.cat([residual, update], 1)), weight)
    assert_close(backend, out, as_read(gated, out) @ meant.T, 0.012)


@pytest.mark.parametrize("tokens", [3, 1100])
def test_both_projections_and_the_gate_make_a_products_inputs(backend, monkeypatch, tokens):
    if backend.package.endswith("cuda"):  # as on Hopper, at a size for the interpreter
        tokens = min(tokens, 130)
        monkeypatch.setattr("baton.kernels.cuda.gated_linear.should_fuse", lambda x, _: len(x) > 3)
    (gate_up, meant_up), x = matrix(backend, 288, 160), backend.random(tokens, 160)
    x[::2, 0] = 100  # so that the tokens' scales differ
    given = fp8_linear.add_rms_norm(x, None, torch.ones_like(x[0]), 1e-5)
    inner = fp8_linear.gated_linear(given, gate_up, None)
    read = given.data.double() * given.scales if fp8_linear.rounds(x) else given.double()
    gate, up = (read.cpu() @ meant_up.T).chunk(2, 1)
    made = inner.data.double() * inner.scales if fp8_linear.rounds(x) else inner
    assert_close(backend, made.to(x.dtype), gate * gate.sigmoid() * up, 0.065)  # e4m3's half step


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about unwritten pairs
@pytest.mark.parametrize(("tokens", "width"), [(2, None), (18, 64)])
def test_fp8_experts_sum_to_what_they_give_one_by_one(backend, tokens, width):
    gate_up, meant_up = matrix(backend, 5, 2 * 80, 72, width=width)
    down, meant_down = matrix(backend, 5, 72, 80, width=width)
    x, shared = backend.random(tokens, 72), backend.random(tokens, 72) / 10
    chosen, weights = torch.rand(tokens, 5).topk(3).indices.int(), torch.rand(tokens, 3)
    chosen[0, 1] = -1
    expected = shared.cpu().double()
    for expert in range(5):
        both = as_read(x, x) @ meant_up[expert].T
        gate, up = (both.to(x.dtype).double() if fp8_linear.rounds(x) else both).chunk(2, 1)
        inner = as_read(gate * gate.sigmoid() * up, x)
        expected += (weights * (chosen == expert)).sum(1)[:, None] * (inner @ meant_down[expert].T)
    choices = TopK(chosen.to(x.device), weights.to(x.device))
    assert_close(backend, moe.fp8_fused_moe(x, gate_up, down, choices, shared), expected, 0.03)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("tokens", "width"), [(2, None), (18, 64)])
def test_weight_only_experts_take_their_inputs_as_they_are(backend, tokens, width):
    gate_up, meant_up = matrix(backend, 3, 2 * 80, 72, width=width, rounds_inputs=False)
    down, meant_down = matrix(backend, 3, 72, 80, width=width, rounds_inputs=False)
    x = backend.random(tokens, 72)
    chosen, weights = torch.rand(tokens, 3).topk(2).indices.int(), torch.rand(tokens, 2)
    expected = torch.zeros(tokens, 72, dtype=torch.float64)
    for expert in range(3):
        gate, up = (x.cpu().double() @ meant_up[expert].T).chunk(2, 1)
        output = (gate * gate.sigmoid() * up) @ meant_down[expert].T
        expected += (weights * (chosen == expert)).sum(1)[:, None] * output
    choices = TopK(chosen.to(x.device), weights.to(x.device))
    backend.assert_close(moe.fp8_fused_moe(x, gate_up, down, choices, None), expected)


def test_a_tokens_own_scale_rounds_it_as_finely_as_a_stored_or_a_groups_scale(backend):
    """So a checkpoint loses nothing when its scales of inputs are left unused."""
    if not fp8_linear.rounds(x := backend.random(16, 1024)):
        pytest.skip("inputs are not rounded here")
    x[:, 7] *= 1000  # an outlier, as real activations have
    ours = backend._replace(package="baton.kernels.cuda").kernel(
        "fp8_activations", "quantize_per_token"
    )(x)
    exact = x.cpu().float()

    def error(result):
        return (result - exact)[:, 8:].norm()

    for block in ((None, None), (1, 128)):
        assert error(ours.data.cpu().float() * ours.scales.cpu()) < 1.05 * error(
            rounded(exact, *block)[2]
        )
