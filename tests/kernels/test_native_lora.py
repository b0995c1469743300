"""The CPU's kernel that adds each token's LoRA product to a layer's output."""

import pytest
import torch

from baton import _native

INPUTS, SIZES, SLOT_SIZE = 75, [40, 13, 8], 4096
RANKS = [[8, 0, 5], [1, 16, 3]]  # of each slot's projections


def fill_slots(dtype):
    """Returns the weights, their table, and each slot's dense update. Unused elements are NaN."""
    weights = torch.full((len(RANKS), SLOT_SIZE), torch.nan, dtype=dtype)
    table, updates = torch.full((len(RANKS), 4, 3), -1), []
    for slot, ranks in enumerate(RANKS):
        start, parts = 16, []
        for projection, (rank, size) in enumerate(zip(ranks, SIZES, strict=True)):
            a, b = (torch.randint(-1, 2, (rank, width)) for width in (INPUTS, size))
            table[slot, 1 + projection] = torch.tensor([start, start + a.numel() + 3, rank])
            for matrix in a, b:
                weights[slot, start : start + matrix.numel()] = matrix.flatten()
                start += matrix.numel() + 3
            parts.append(a.T @ b)
        updates.append(torch.cat(parts, 1))
    return weights, table, torch.stack([*updates, torch.zeros_like(updates[0])])


def add_lora(*tensors, first_entry=1, sizes=SIZES):
    _native.add_lora(*map(torch.to_dlpack, tensors), first_entry, sizes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_each_replay_adds_the_products_of_the_slots_that_the_tokens_have(instruction_set, dtype):
    """Whole numbers, so that the sums are exact in float32 and rounded once."""
    weights, table, updates = fill_slots(dtype)
    x, base = torch.randint(-15, 16, (5, INPUTS)), torch.randint(-99, 99, (5, sum(SIZES)))
    out, slots, tape = base.to(dtype), torch.full((5,), -1, dtype=torch.int32), _native.Tape()
    tape.record(lambda: add_lora(out, x.to(dtype), slots, weights, table))
    assert torch.equal(out, base)
    for step in [0, 1, -1, 1, 0], [-1, -1, 0, -1, -1], [1] * 5:
        out.copy_(base)
        slots.copy_(torch.tensor(step))
        tape.replay()
        assert torch.equal(out, (base + (x[:, None] @ updates[step])[:, 0]).to(dtype))


@pytest.mark.parametrize(
    ("slot", "entry", "options", "words"),
    [
        (2, (0, 0, 1), {}, "slot is out of range"),
        (-2, (0, 0, 1), {}, "slot is out of range"),
        (0, (SLOT_SIZE - INPUTS + 1, 0, 1), {}, "outside its slot"),
        (0, (0, SLOT_SIZE - 1, 1), {}, "outside its slot"),
        (0, (0, 0, -1), {}, "outside its slot"),
        (0, (0, 0, 1), {"first_entry": 2}, "no such entries"),
        (0, (0, 0, 1), {"sizes": [40, 13]}, "shapes differ"),
    ],
)
def test_what_would_be_read_out_of_bounds_is_refused(slot, entry, options, words):
    weights, table, _ = fill_slots(torch.float32)
    table[0, 1] = torch.tensor(entry)
    out, x, slots = torch.zeros(1, sum(SIZES)), torch.zeros(1, INPUTS), torch.tensor([slot]).int()
    with pytest.raises(ValueError, match=words):
        add_lora(out, x, slots, weights, table, **options)
