"""Checks an adapter's config and header in a sandbox process.

Their cost has no bound: a header can list any number of tensors, and a config holds regular
expressions. In the router's own process they would hold the GIL, and so stall every stream. Nodes
are sent only the adapters that passed within this budget.
"""

import asyncio
from http import HTTPStatus

from baton.checkpoint.adapter_archive import AdapterArchive
from baton.checkpoint.lora import header_size_bytes, parse_adapter
from baton.core.errors import BatonError, RequestError
from baton.core.units import GIB
from baton.sandbox.pool import SandboxPool
from baton.sandbox.process import ForkServer, SandboxError
from baton.sandbox.protocol import CallBudget

BUDGET = CallBudget(10.0, GIB)  # several times what a module for each of Kimi's experts takes
_WORKERS = 2


class HeaderReader:
    """The handler in the sandbox process."""

    def __init__(self) -> None:
        pass

    def rank(self, config: bytes, header: bytes, size_bytes: int) -> int:
        try:
            return parse_adapter(config, header, size_bytes).rank
        except BatonError as error:
            raise RequestError(str(error)) from error


class AdapterChecker:
    """Starts its processes on first use."""

    def __init__(self, budget: CallBudget = BUDGET) -> None:
        self._budget = budget
        self._pool = SandboxPool(ForkServer(HeaderReader), _WORKERS)

    async def check(self, archive: AdapterArchive) -> int:
        """Returns the adapter's rank. Raises `BatonError` if no model could apply it."""
        files = await asyncio.to_thread(_without_tensors, archive)
        try:
            return await self._pool.submit(self._budget, HeaderReader.rank, *files).result()
        except RequestError as error:
            if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                raise
            if isinstance(error, SandboxError):
                raise BatonError(
                    f"reading its config and its list of tensors {error.reason}; simplify "
                    "rank_pattern and alpha_pattern"
                ) from error
            raise BatonError(str(error)) from error


def _without_tensors(archive: AdapterArchive) -> tuple[bytes, bytes, int]:
    config, weights = archive.files()
    return config, bytes(weights[: header_size_bytes(weights)]), len(weights)
