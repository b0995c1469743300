"""Puts an adapter's archive together from its chunks, and gives the adapter to this rank."""

from baton.checkpoint.adapter_archive import AdapterArchive
from baton.core.adapters import AdapterTask, AddAdapter, ReadAdapter, RemoveAdapter, WriteAdapter
from baton.core.errors import BatonError
from baton.core.weight_updates import NO_RESULT, TaskResult
from baton.models.lora import AdapterStore


class AdapterReceiver:
    """Runs the tasks of the node's `AdapterKeeper`, beside the steps."""

    def __init__(self, adapters: AdapterStore, keeps_archives: bool) -> None:
        """Only rank 0 keeps an archive once it is added, for the routers that lack it."""
        self._adapters = adapters
        self._keeps_archives = keeps_archives
        self._archives: dict[str, AdapterArchive] = {}  # by the digest that each should have

    def run(self, task: AdapterTask) -> TaskResult:
        match task:
            case WriteAdapter(_, digest, _, data):
                if digest not in self._archives:
                    self._archives[digest] = AdapterArchive()
                self._archives[digest].append(data)
            case AddAdapter(_, digest):
                self._add(digest)
            case ReadAdapter(_, digest, offset) if self._keeps_archives:
                return TaskResult(chunk=self._archives[digest].read_chunk(offset))
            case RemoveAdapter(digest):
                self._adapters.remove(digest)
                self._close(digest)
        return NO_RESULT

    def _add(self, digest: str) -> None:
        archive = self._archives.get(digest)
        if not archive or archive.digest != digest:
            raise BatonError("what arrived does not have the adapter's digest")
        self._adapters.add(digest, *archive.files())
        if not self._keeps_archives:
            self._close(digest)

    def _close(self, digest: str) -> None:
        if archive := self._archives.pop(digest, None):
            archive.close()
