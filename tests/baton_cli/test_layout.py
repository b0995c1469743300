import pytest

from baton.core.errors import BatonError
from baton.core.settings import Device, DType, EngineSettings, TopologySettings, TransferProtocol
from baton.core.units import GIB
from baton_cli.children.specs import Memory, Survey
from baton_cli.layout import lay_out


def plan(free_gib, weights_gib=15, **topology):
    cards = tuple(Memory(80 * GIB, free * GIB) for free in free_gib)
    weights_bytes = int(weights_gib * GIB)
    survey = Survey(
        Device.CUDA, "", DType.BFLOAT16, (TransferProtocol.IPC,), weights_bytes, cards, 1, True
    )
    slots = lay_out(TopologySettings(**topology), survey, EngineSettings())
    return {slot.id: (*slot.cards, slot.budget_bytes // GIB) for slot in slots}


@pytest.mark.parametrize(
    ("topology", "names"),
    [
        ({}, "prefill-0 decode-0"),
        ({"mixed": 2}, "mixed-0 mixed-1"),
        ({"prefill": 2}, "prefill-0 prefill-1 decode-0"),
        ({"prefill": 0, "mixed": 1}, "decode-0 mixed-0"),
    ],
)
def test_topology_defaults(topology, names):
    assert list(plan([80] * 4, **topology)) == names.split()


def test_nodes_get_a_card_each_or_split_one():
    assert plan([80, 80]) == {"prefill-0": (0, 72), "decode-0": (1, 72)}
    assert plan([80], mixed=2) == {"mixed-0": (0, 36), "mixed-1": (0, 36)}


def test_a_decode_node_gets_twice_a_prefill_nodes_share_of_what_both_can_spare():
    assert plan([80], weights_gib=15.5) == {"prefill-0": (0, 30), "decode-0": (0, 42)}


def test_a_card_that_is_in_use_is_passed_over():
    assert plan([5, 80, 60]) == {"prefill-0": (1, 72), "decode-0": (2, 60)}


def test_with_no_room_for_two_copies_the_default_is_one_mixed_node(caplog):
    assert plan([80], weights_gib=60) == {"mixed-0": (0, 72)}
    assert "no room for two copies of the weights (60.00 GiB each)" in caplog.text


def test_a_topology_that_was_asked_for_is_never_changed():
    with pytest.raises(BatonError, match=r"would have 36\.00 GiB; run fewer nodes"):
        plan([80], weights_gib=60, decode=1)
