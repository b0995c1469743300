from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from baton.engine.step import Span, Step
from baton.kernels.metadata import PREFIX_PART_FIELDS, PREFIX_PARTS, PREFIX_TILE_TOKENS
from baton.worker.input_batch import input_layout
from baton.worker.shared_prefixes import PrefixGroupFinder, plan_prefixes

BLOCK, TOKEN_BYTES = 16, 4096  # Llama-3.1-8B's


def batch(sequences, sizes=None):
    """Each sequence is a list of (name, tokens). Equal beginnings are in the same blocks."""
    tables, blocks, spans = np.zeros((len(sequences), 4096), np.int32), {}, []
    for row, pieces in enumerate(sequences):
        own = [
            blocks.setdefault((*pieces[: depth + 1], index), len(blocks))
            for depth, (_, tokens) in enumerate(pieces)
            for index in range(tokens // BLOCK)
        ]
        tables[row, : len(own)] = own
        size = sizes[row] if sizes else 1
        spans.append(Span(row, len(own) * BLOCK - size, size, [0] * size, (), True))
    return tables, spans


def groups_of(sequences):
    tables, spans = batch(sequences)
    found = PrefixGroupFinder(tables, BLOCK, TOKEN_BYTES).find(spans, 16)
    return sorted((group.spans, group.length) for group in found)


def test_agents_on_one_system_prompt_are_one_group():
    agents = [[("system", 8192), (n, 160)] for n in range(64)]
    assert groups_of([*agents, [("other", 9000)]]) == [(list(range(64)), 8192)]


def test_a_prefix_is_shared_only_where_that_pays():
    assert groups_of([[(n, 8192)] for n in range(64)]) == []
    assert groups_of([[("short", 512), (n, 16)] for n in range(4)]) == []
    assert groups_of([[("pair", 32_768), (n, 16)] for n in range(2)]) == []


def test_of_nested_prefixes_the_level_that_saves_most_is_taken():
    def rollouts(system, task):
        return [[("system", system), (n // 8, task), (n, 16)] for n in range(16)]

    assert groups_of(rollouts(512, 4096)) == [([*range(8)], 4608), ([*range(8, 16)], 4608)]
    assert groups_of(rollouts(8192, 128)) == [([*range(16)], 8192)]


PIECES = st.lists(st.sampled_from([("a", 48), ("b", 304), ("c", 2048)]), min_size=1, max_size=4)


@given(st.lists(st.tuples(PIECES, st.sampled_from([1, 1, 4, 16]), st.integers(1, 40)), max_size=6))
def test_a_plan_reads_each_shared_key_once_from_the_right_block_and_fits_its_buffers(families):
    members = [(pieces, size) for pieces, size, count in families for _ in range(count)]
    sequences = [[*pieces, (n, 16 * (n % 2))] for n, (pieces, _) in enumerate(members)]
    tables, spans = batch(sequences, [size for _, size in members])
    plan = plan_prefixes(spans, PrefixGroupFinder(tables, BLOCK, TOKEN_BYTES).find(spans, 16))
    owners = [(index, offset) for index, span in enumerate(spans) for offset in range(span.size)]

    ranges_by_slot, slots_by_token = {}, Counter()
    for first, count, row, begin, end, slot, stride in plan.parts:
        assert count <= PREFIX_TILE_TOKENS
        for n, token in enumerate(plan.tokens[first : first + count]):
            own_row = spans[owners[token][0]].row
            assert (tables[own_row, : end // BLOCK] == tables[row, : end // BLOCK]).all()
            assert slot + n * stride not in ranges_by_slot
            ranges_by_slot[slot + n * stride] = token, begin, end
            slots_by_token[token] += 1
    for token, (index, offset) in enumerate(owners):
        length, first_slot, splits = plan.spans[index]
        assert length <= spans[index].start
        assert slots_by_token[token] == splits
        position = 0
        for split in range(splits):
            owner, begin, end = ranges_by_slot[first_slot + offset * splits + split]
            assert (owner, begin) == (token, position)
            position = end
        assert position == length

    layout = input_layout(Step((), tuple(spans)).shape()._replace(shares_prefixes=True), 1, False)
    room = range(layout.size)
    assert len(plan.parts) * PREFIX_PART_FIELDS <= len(room[layout.prefix_parts])
    slots = len(room[layout.prefix_tokens]) + PREFIX_PARTS * PREFIX_TILE_TOKENS
    assert max(ranges_by_slot, default=0) < slots
