import pytest
import torch

from baton.kernels import fp8_linear, moe
from baton.kernels.fp8_types import E4M3, Fp8Activations, Fp8Weight
from baton.kernels.layer_options import GELU_TANH, ExpertOptions, ScaledUpdate
from baton.kernels.metadata import TopK
from tests.support.activations import CLAMPED, FORMULAS
from tests.support.fp8_weights import fake_quantize_per_token, quantize_weight


@pytest.fixture
def backend(backend, monkeypatch):
    """Makes the interpreter and the reference quantize activations, as a GPU does in 16 bits."""
    if backend.name == "cpu" or backend.device == "cuda":
        return backend
    monkeypatch.setattr(fp8_linear, "has_fp8_kernels", lambda x: True)
    return backend._replace(dtype=torch.float16)


def random_weight(backend, *shape, group_size=None, quantize_activations=True):
    """Returns an FP8 weight with widely different scales, and its values in float64."""
    group_size, inputs = group_size or shape[-1], shape[-1]
    data = (100 * torch.randn(shape)).clamp(-448, 448).to(E4M3)
    scales = (0.1 + torch.rand(*shape[:-1], -(-inputs // group_size))) / (50 * inputs**0.5)
    values = data.double() * scales[..., torch.arange(inputs) // group_size]
    on_device = data.to(backend.device), scales.mT.contiguous().to(backend.device)
    return Fp8Weight(*on_device, group_size, quantize_activations), values


def dequantized(x):
    return x.data.double() * x.scales


def as_multiplied(x, like):
    """Returns the values that a GEMM multiplies, given `x` on the device of `like`."""
    x = x.cpu().double()
    return fake_quantize_per_token(x) if fp8_linear.has_fp8_kernels(like) else x


def assert_close(backend, actual, expected, if_rounded):
    if fp8_linear.has_fp8_kernels(actual):
        assert ((actual.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < if_rounded
    else:
        backend.assert_close(actual, expected)


def compare(backend, tokens, outputs, inputs, group_size, quantize_activations):
    weight, values = random_weight(
        backend, outputs, inputs, group_size=group_size, quantize_activations=quantize_activations
    )
    x = backend.random(tokens, inputs) * (0.2 + 5 * backend.random(tokens, 1).abs())
    bias = backend.random(outputs) if tokens % 2 else None
    read = as_multiplied(x, x) if quantize_activations else x.cpu().double()
    expected = read @ values.T + (0 if bias is None else bias.cpu())
    # Rounding the inputs, or leaving that out, would change the result by 0.025.
    out = fp8_linear.fp8_linear(x, weight, bias)
    assert_close(backend, out, expected, 0.012)
    assert_close(
        backend, out, fp8_linear.fp8_linear_reference(x, weight, bias).cpu().double(), 0.012
    )


BOTH_MODES = pytest.mark.parametrize(
    "quantize_activations", [True, False], ids=["rounded", "weight-only"]
)


@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "group_size"),
    [
        (1, 40, 512, None),  # folded
        (13, 70, 256, 128),
        (6, 37, 200, None),
        (40, 48, 168, 32),
        (131, 144, 320, 128),
        (130, 32, 64, None),
    ],
)
@BOTH_MODES
def test_a_gemm_equals_that_of_the_dequantized_weights(
    backend, tokens, outputs, inputs, group_size, quantize_activations
):
    compare(backend, tokens, outputs, inputs, group_size, quantize_activations)


@pytest.mark.gpu
@pytest.mark.parametrize("group_size", [None, 128])
@pytest.mark.parametrize("tokens", [1, 32, 51, 101, 2501])
@BOTH_MODES
def test_a_gemm_of_a_real_size(backend, tokens, group_size, quantize_activations):
    if backend.device != "cuda" or backend.dtype is not torch.bfloat16:
        pytest.skip("only the GPU's usual dtype is worth this size")
    compare(backend, tokens, 1024, 14336, group_size, quantize_activations)
    compare(backend, tokens, 1536, 1024, group_size, quantize_activations)


@pytest.mark.parametrize("tokens", [1, 100])
def test_the_cpu_reads_every_e4m3_exactly(tokens):
    numbers = torch.arange(256, dtype=torch.uint8).view(E4M3).float().nan_to_num()
    weight = Fp8Weight(numbers.diag().to(E4M3), torch.ones(1, 256), 256)
    assert torch.equal(fp8_linear.fp8_linear(torch.ones(tokens, 256), weight)[0], numbers)


def test_a_norm_and_a_gate_make_the_input_of_a_gemm(backend):
    residual, update, gain = backend.random(3, 72), backend.random(3, 72), backend.random(72)
    weight, values = random_weight(backend, 16, 72)
    total = residual + update
    normed = torch.rms_norm(total.cpu().double(), [72], gain.cpu().double(), 1e-5)
    out = fp8_linear.fp8_linear(fp8_linear.add_rms_norm(residual, update, gain, 1e-5), weight)
    assert torch.equal(residual, total)
    assert_close(backend, out, as_multiplied(normed, out) @ values.T, 0.012)

    gated = torch.nn.functional.silu(residual.double()) * update
    out = fp8_linear.fp8_linear(fp8_linear.act_and_mul(torch.cat([residual, update], 1)), weight)
    assert_close(backend, out, as_multiplied(gated, out) @ values.T, 0.012)


def test_a_sandwich_norm_and_a_gelu_gate_make_the_input_of_a_gemm(backend):
    (residual, update), (gain, inner) = backend.random(2, 3, 72), backend.random(2, 72)
    total = residual + torch.rms_norm(update.double(), [72], inner.double() + 1, 1e-5)
    gated = FORMULAS[GELU_TANH](residual.double(), update)
    for made, expected in [
        (fp8_linear.act_and_mul(torch.cat([residual, update], 1), GELU_TANH), gated),
        (
            fp8_linear.add_rms_norm(residual, ScaledUpdate(update, inner), gain, 1e-5, 1.0),
            torch.rms_norm(total, [72], gain.double() + 1, 1e-5),
        ),
    ]:
        made = dequantized(made) if isinstance(made, Fp8Activations) else made
        assert_close(backend, made.to(gain.dtype), expected.cpu(), 0.065)  # e4m3's half step


@pytest.mark.parametrize("tokens", [3, 1100])
def test_both_projections_and_the_gate_make_the_input_of_a_gemm(backend, monkeypatch, tokens):
    if backend.is_interpreted:  # as on Hopper, at a size for the interpreter
        tokens = min(tokens, 130)
        monkeypatch.setattr("baton.kernels.cuda.gated_linear.should_fuse", lambda x, _: len(x) > 3)
    (gate_up, up_values), x = random_weight(backend, 288, 160), backend.random(tokens, 160)
    x[::2, 0] = 100  # so that the tokens' scales differ
    given = fp8_linear.add_rms_norm(x, None, torch.ones_like(x[0]), 1e-5)
    inner = fp8_linear.gated_linear(given, gate_up, None)
    read = dequantized(given) if isinstance(given, Fp8Activations) else as_multiplied(given, x)
    gate, up = (read.cpu() @ up_values.T).chunk(2, 1)
    made = dequantized(inner) if isinstance(inner, Fp8Activations) else inner
    assert_close(backend, made.to(x.dtype), gate * gate.sigmoid() * up, 0.065)  # e4m3's half step


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about unwritten pairs
@pytest.mark.parametrize(("tokens", "group_size"), [(2, None), (18, 64)])
def test_fp8_experts_sum_to_what_they_give_one_by_one(backend, tokens, group_size):
    gate_up, up_values = random_weight(backend, 5, 2 * 80, 72, group_size=group_size)
    down, down_values = random_weight(backend, 5, 72, 80, group_size=group_size)
    x, shared = backend.random(tokens, 72), backend.random(tokens, 72) / 10
    chosen, weights = torch.rand(tokens, 5).topk(3).indices.int(), torch.rand(tokens, 3)
    chosen[0, 1] = -1
    expected = shared.cpu().double()
    for expert in range(5):
        both = as_multiplied(x, x) @ up_values[expert].T
        gate, up = (both.to(x.dtype).double() if fp8_linear.has_fp8_kernels(x) else both).chunk(
            2, 1
        )
        inner = as_multiplied(gate * gate.sigmoid() * up, x)
        expected += (weights * (chosen == expert)).sum(1)[:, None] * (inner @ down_values[expert].T)
    topk = TopK(chosen.to(x.device), weights.to(x.device))
    out = moe.fp8_fused_moe(x, gate_up, down, topk, shared)
    assert_close(backend, out, expected, 0.03)
    reference = moe.fp8_fused_moe_reference(x, gate_up, down, topk, shared)
    assert_close(backend, out, reference.cpu().double(), 0.06)  # each may round a value either way


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("tokens", "group_size"), [(2, None), (18, 64)])
def test_weight_only_experts_take_their_inputs_as_they_are(backend, tokens, group_size):
    gate_up, up_values = random_weight(
        backend, 3, 2 * 80, 72, group_size=group_size, quantize_activations=False
    )
    down, down_values = random_weight(
        backend, 3, 72, 80, group_size=group_size, quantize_activations=False
    )
    x = backend.random(tokens, 72)
    chosen, weights = torch.rand(tokens, 3).topk(2).indices.int(), torch.rand(tokens, 2)
    options = ExpertOptions(CLAMPED, backend.random(3, 2 * 80), backend.random(3, 72))
    expected = torch.zeros(tokens, 72, dtype=torch.float64)
    for expert in range(3):
        gate_up_bias, down_bias = (bias.cpu() for bias in options.biases_of(expert))
        gate, up = (x.cpu().double() @ up_values[expert].T + gate_up_bias).chunk(2, 1)
        output = FORMULAS[CLAMPED](gate, up) @ down_values[expert].T + down_bias
        expected += (weights * (chosen == expert)).sum(1)[:, None] * output
    topk = TopK(chosen.to(x.device), weights.to(x.device))
    backend.assert_close(moe.fp8_fused_moe(x, gate_up, down, topk, None, options), expected)


def test_a_tokens_own_scale_rounds_it_as_finely_as_a_stored_or_a_groups_scale(backend):
    """So a checkpoint loses nothing when its scales of inputs are left unused."""
    if backend.name != "triton" or not fp8_linear.has_fp8_kernels(x := backend.random(16, 1024)):
        pytest.skip("only Triton has this kernel, for 16-bit activations")
    from baton.kernels.cuda.fp8_activations import quantize_per_token

    x[:, 7] *= 1000  # an outlier, as real activations have
    ours, reference = quantize_per_token(x), fp8_linear.quantize_per_token_reference(x)
    assert torch.equal(dequantized(ours), dequantized(reference))
    exact = x.cpu().float()

    def error(result):
        return (result - exact)[:, 8:].norm()

    for block in ((None, None), (1, 128)):
        assert error(ours.data.cpu().float() * ours.scales.cpu()) < 1.05 * error(
            quantize_weight(exact, *block)[2]
        )
