import torch

from baton.kernels.block_copy import copy_blocks_reference


def test_blocks_land_byte_for_byte_and_nothing_else_changes(backend):
    source, target = (
        torch.randint(256, (2, blocks, 20_032), dtype=torch.uint8, device=backend.device)
        for blocks in (8, 10)
    )
    sources, targets = [1, 2, 3, 7, 0], [4, 5, 9, 0, 1]
    expected = target.clone()
    copy_blocks_reference(
        source[..., :-64], expected[..., 64:], *map(backend.ints, (sources, targets))
    )
    assert torch.equal(expected[:, 9, 64:], source[:, 3, :-64])
    ids = backend.ints([*sources, 4]), backend.ints([*targets, 2])
    backend.kernel("block_copy", "prepare_copy")(source[..., :-64], target[..., 64:], *ids)(5)
    assert torch.equal(target, expected)
