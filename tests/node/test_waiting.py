"""Waiting for a node's ranks to start."""

import asyncio

import pytest

from baton.core.errors import BatonError
from baton.node.waiting import until_all


@pytest.mark.parametrize("culprit", range(4))
def test_of_ranks_that_fail_at_once_the_first_gives_the_reason(culprit):
    async def start():
        loop = asyncio.get_running_loop()
        reports = [loop.create_future() for _ in range(4)]
        loop.call_soon(reports[culprit].set_exception, BatonError("too little memory"))
        for report in reports[:culprit] + reports[culprit + 1 :]:
            loop.call_soon(report.set_exception, BatonError("a rank is gone"))
        await until_all(*reports)

    with pytest.raises(BatonError, match="too little memory"):
        asyncio.run(start())
