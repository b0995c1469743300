import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from baton.kernels import sampling
from baton.kernels.metadata import NO_TOKEN, SamplingMetadata
from baton.worker.noise import noise_keys


def params(rows, temperature=1.0, top_p=1.0, top_k=0, device="cpu", seeds=None, positions=None):
    seeds = np.arange(rows) if seeds is None else seeds
    positions = np.zeros(rows, np.int32) if positions is None else positions
    return SamplingMetadata(
        torch.full((rows,), temperature, dtype=torch.float32, device=device),
        torch.full((rows,), top_p, dtype=torch.float32, device=device),
        torch.full((rows,), top_k, dtype=torch.int32, device=device),
        torch.from_numpy(noise_keys(seeds.astype(np.uint64), positions)).to(device),
    )


FILTERS = [(1.0, 1.0, 0), (0.7, 0.8, 0), (1.5, 1.0, 5), (2.0, 0.6, 12)]


@pytest.mark.parametrize(("temperature", "top_p", "top_k"), FILTERS)
@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_draws_follow_the_distribution_that_transformers_filters(temperature, top_p, top_k, varied):
    torch.manual_seed(0)
    rows, logits = 40_000, torch.randn(1, 30) * 1.5
    scores = TopKLogitsWarper(top_k or 30)(None, logits / temperature)
    chances = TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0]

    noise = {"seeds": np.zeros(rows), varied: np.arange(rows, dtype=np.int32)}
    drawn = sampling.sample(
        logits.repeat(rows, 1), params(rows, temperature, top_p, top_k, **noise)
    )
    counts = drawn.bincount(minlength=30)
    assert not counts[chances == 0].any()
    assert ((counts - rows * chances).abs() <= 4.5 * (rows * chances).sqrt()).all()


@pytest.mark.parametrize(("temperature", "top_p", "top_k"), FILTERS)
def test_every_device_draws_the_same_tokens_as_the_reference(backend, temperature, top_p, top_k):
    logits = backend.random(12, 9001) * 2
    logits[:, 100:200] = -torch.inf
    expected = sampling.sample_reference(logits.cpu(), params(12, temperature, top_p, top_k))
    sample = backend.kernel("sampling", "sample")
    drawn = sample(logits, params(12, temperature, top_p, top_k, backend.device))
    assert drawn.tolist() == expected.tolist()
    assert drawn.tolist() != logits.argmax(-1).tolist()


@pytest.mark.parametrize("top_p", [0.01, 0.3])
def test_a_narrow_top_p_on_flat_logits_with_ties_rejects_draws_as_the_reference(backend, top_p):
    logits = (backend.random(12, 13_000) * 8).round() / 16
    expected = sampling.sample_reference(logits.cpu(), params(12, top_p=top_p))
    drawn = backend.kernel("sampling", "sample")(logits, params(12, 1.0, top_p, 0, backend.device))
    assert drawn.tolist() == expected.tolist()
    assert drawn.tolist() != sampling.sample_reference(logits.cpu(), params(12)).tolist()


@pytest.mark.parametrize(
    "narrow", [{"temperature": 0.0}, {"temperature": 1e-5}, {"top_k": 1}, {"top_p": 0.0}]
)
def test_the_narrowest_settings_are_greedy(backend, narrow):
    logits = backend.random(4, 9001)
    logits[range(4), [0, 5000, 8192, 9000]] = 6
    drawn = backend.kernel("sampling", "sample")(logits, params(4, device=backend.device, **narrow))
    assert drawn.tolist() == [0, 5000, 8192, 9000]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("settings", [(0.0, 1.0, 0), (1.0, 0.9, 10)], ids=["greedy", "drawn"])
def test_only_rows_with_broken_logits_get_no_token(backend, settings):
    logits = backend.random(8, 9001)
    logits[0], logits[1, 17], logits[2, 9000] = torch.nan, torch.nan, torch.nan
    logits[3, 17], logits[4, 9000], logits[5] = torch.inf, torch.inf, -torch.inf
    logits[6, 1:], logits[7, 8500] = -torch.inf, 60
    drawn = backend.kernel("sampling", "sample")(logits, params(8, *settings, backend.device))
    assert drawn.tolist() == [NO_TOKEN] * 6 + [0, 8500]
