"""What happens to the requests that share blocks with one that computes NaN."""

import pytest

from tests.support.fakes import FakeCluster, FakeNode, FakeRunner, answer, expected, request

POISON = 77


class SpreadingRunner(FakeRunner):
    """As real attention does, a span with the poisoned token spoils all the KV that it writes."""

    def __init__(self):
        super().__init__()
        self._spoiled = set()

    def run(self, step):
        result, non_finite = super().run(step), set()
        for index, span in sorted(enumerate(step.spans), key=lambda pair: pair[1].start):
            slots = [
                (self.tables[span.row, 0][at // 4], at % 4) for at in range(span.start + span.size)
            ]
            self._spoiled -= set(slots[span.start :])
            if POISON in span.token_ids or self._spoiled & set(slots):
                self._spoiled |= set(slots[span.start :])
                non_finite.add(index)
        return result._replace(non_finite=frozenset(non_finite))


@pytest.mark.parametrize("names", [["mixed-0"], ["prefill-0", "decode-0"]], ids=" ".join)
def test_a_request_that_shared_spoiled_blocks_is_computed_again(names):
    nodes = [FakeNode(name, shares=True, budget=32) for name in names]
    nodes[0].runner = SpreadingRunner()
    cluster = FakeCluster(nodes)
    cluster.frozen.add(names[0])  # so that both arrive before either is computed
    prefix = list(range(1, 10))
    poisoned = cluster.submit(request([*prefix, POISON], 5))
    sound = cluster.submit(wanted := request([*prefix, 10], 5))
    cluster.settle()
    cluster.frozen.clear()
    while waiting := [end for move, end in cluster.next_events() if move == cluster.deliver]:
        cluster.deliver(waiting[0])
    cluster.settle()

    assert poisoned.error.status == 500
    assert "non-finite" in str(poisoned.error)
    assert len(poisoned.record.attempts) == 1
    assert not poisoned.tokens
    assert len(sound.record.attempts) == 2
    assert answer(sound) == expected(wanted)
    cluster.assert_idle()
