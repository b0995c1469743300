"""The LoRA kernels, against a product for each row in float64."""

import numpy as np
import pytest
import torch

from baton.kernels.activation import act_and_mul_reference
from baton.kernels.fp8_linear import quantize_per_token_reference
from baton.kernels.layer_options import GELU_TANH
from baton.kernels.lora_types import LoraLayer, LoraSlots
from baton.worker.lora.tiles import tile_layout

# Of each slot, by projection. Slot 1 overflows, and no row that is compared uses it.
RANKS = [(3, 0, 16, 2, 5), (2, 2, 2, 2, 2), (37, 16, 1, 0, 9), (0, 0, 0, 0, 0)]


class Adapters:
    """Random adapters for one layer, in slots whose other elements are all NaN."""

    def __init__(self, backend, inputs, sizes, matrices=1, max_rank=37):
        self.backend, self.layer = backend, LoraLayer(2, matrices, inputs, sizes, True)
        capacity = sum(matrices * max_rank * (inputs + size) + 32 for size in sizes)
        weights = backend.random(len(RANKS), capacity + -capacity % 16).fill_(torch.nan)
        table = torch.zeros(len(RANKS), 7, 3, dtype=torch.int64)
        self.updates = torch.zeros(len(RANKS), matrices, inputs, sum(sizes), dtype=torch.float64)
        for slot, ranks in enumerate(RANKS):
            end = 0
            for index, update in enumerate(self.updates[slot].split(sizes, 2)):
                rank = table[slot, 2 + index, 2] = min(ranks[index], max_rank)
                a = backend.random(matrices, rank, inputs) / inputs**0.5
                b = backend.random(matrices, rank, sizes[index]) / max(rank, 1) ** 0.5
                for field, factor in enumerate((a, b * torch.inf if slot == 1 else b)):
                    table[slot, 2 + index, field] = end
                    weights[slot, end : end + factor.numel()] = factor.flatten()
                    end += factor.numel() + -factor.numel() % 16
                update += a.cpu().double().mT @ b.cpu().double()
        self.slots = LoraSlots(weights, table.to(backend.device), max_rank)

    def batch(self, tokens):
        """Returns a batch that uses every slot and the base, and each token's slot."""
        slots = np.resize(np.array([0, 2, -1, 1, 3, 0, 0], np.int32), tokens)
        layout = tile_layout(tokens, len(RANKS))
        packed = torch.from_numpy(layout.pack(slots)).to(self.backend.device)
        return layout.view(packed, self.slots), torch.from_numpy(slots)

    def updated(self, y, x, slots, matrices=0):
        updates = self.updates[slots, matrices].where((slots >= 0)[:, None, None], 0)
        return y.cpu().double() + (x.cpu().double()[:, None] @ updates)[:, 0]

    def assert_close(self, actual, expected, slots):
        self.backend.assert_close(actual.cpu()[slots != 1], expected[slots != 1])


@pytest.mark.parametrize(
    ("tokens", "inputs", "sizes", "max_rank"),
    [
        (1, 1100, (300,), 16),
        (9, 72, (272, 24, 40), 37),
        (260, 40, (24, 136), 16),
        (5, 40, (48, 16, 4, 4, 20), 16),
    ],
)
def test_each_row_gets_the_update_of_its_own_adapter(backend, tokens, inputs, sizes, max_rank):
    adapters = Adapters(backend, inputs, sizes, max_rank=max_rank)
    x, y = backend.random(tokens, inputs), backend.random(tokens, sum(sizes))
    batch, slots = adapters.batch(tokens)
    result = backend.kernel("lora", "add_lora")(y.clone(), x, adapters.layer, batch)
    adapters.assert_close(result, adapters.updated(y, x, slots), slots)
    assert torch.equal(result[slots < 0], y[slots < 0])


def test_a_narrowed_batch_changes_only_its_own_rows(backend):
    adapters = Adapters(backend, 24, (40,), max_rank=16)
    x, y = backend.random(7, 24), backend.random(7, 40)
    (batch, slots), result = adapters.batch(7), y.clone()
    narrowed = batch.narrow(1, 6).narrow(3, 2)
    backend.kernel("lora", "add_lora")(result[4:6], x[4:6], adapters.layer, narrowed)
    slots[:4] = slots[6:] = -1
    adapters.assert_close(result, adapters.updated(y, x, slots), slots)


@pytest.mark.parametrize("in_fp8", [False, True])
def test_the_gate_follows_the_update_and_applies_to_every_row(backend, in_fp8):
    if in_fp8 and (
        backend.name == "cpu" or (backend.device, backend.dtype.itemsize) == ("cuda", 4)
    ):
        pytest.skip("only a GPU in 16 bits quantizes activations")
    adapters = Adapters(backend, 48, (264, 264), max_rank=16)
    x, y = backend.random(7, 48), backend.random(7, 528)
    given = quantize_per_token_reference(x) if in_fp8 else x
    x = given.data.float() * given.scales if in_fp8 else x
    batch, slots = adapters.batch(7)
    gate = backend.kernel("lora", "add_lora_and_gate")
    expected = act_and_mul_reference(adapters.updated(y, x, slots), GELU_TANH)
    adapters.assert_close(gate(y, given, adapters.layer, batch, GELU_TANH), expected, slots)


def test_an_embedding_takes_a_column_of_a_and_none_for_another_rank_s_token(backend):
    adapters = Adapters(backend, 50, (40,), max_rank=16)
    ids, y = backend.ints([49, 0, 3, 4, 5, -1, 50]), backend.random(7, 40)
    batch, slots = adapters.batch(7)
    expected = adapters.updated(y, ids.cpu()[:, None] == torch.arange(50), slots)
    result = backend.kernel("lora", "add_lora")(y, ids, adapters.layer, batch)
    adapters.assert_close(result, expected, slots)


def test_each_head_has_its_own_matrices(backend):
    adapters = Adapters(backend, 24, (40,), matrices=3, max_rank=16)
    x, y = backend.random(5, 3, 32)[..., :24], backend.random(3, 5, 40).transpose(0, 1)
    batch, slots = adapters.batch(5)
    expected = [adapters.updated(y[:, head], x[:, head], slots, head) for head in range(3)]
    result = backend.kernel("lora", "add_lora")(y, x, adapters.layer, batch)
    adapters.assert_close(result, torch.stack(expected, 1), slots)


def test_each_pair_has_the_matrices_of_its_adapter_and_expert(backend):
    adapters, tokens = Adapters(backend, 24, (16, 16), matrices=3, max_rank=16), 42
    ids = torch.tensor([[0, 2], [0, -1], [0, 1]]).repeat(tokens // 3, 1)  # a group of two tiles
    x, y = backend.random(tokens, 24), backend.random(2 * tokens, 32)
    batch, slots = adapters.batch(tokens)
    group_pairs = backend.kernel("lora_pairs" if backend.is_interpreted else "lora", "group_pairs")
    pairs = group_pairs(batch, backend.ints(ids.tolist()), 3)
    slots, ids = slots.repeat_interleave(2), ids.flatten()
    expected = adapters.updated(y, x.repeat_interleave(2, 0), slots, ids)
    result = backend.kernel("lora", "add_lora_and_gate")(y, x, adapters.layer, pairs, GELU_TANH)
    adapters.assert_close(
        result, act_and_mul_reference(expected, GELU_TANH), slots.where(ids >= 0, 1)
    )
