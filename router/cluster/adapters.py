"""The router's copy of the adapter catalog, and the archives of the versions that are in use."""

import asyncio
from collections import Counter
from dataclasses import dataclass

from baton.checkpoint.adapter_archive import AdapterArchive
from baton.core.adapters import AdapterCatalog, AdapterInfo, AdaptersInUse


@dataclass(eq=False)
class AdapterVersion:
    """One digest that the catalog, a request or a load refers to."""

    digest: str
    rank: int
    size_bytes: int
    archive: AdapterArchive | None = None  # None until it has been downloaded from a node


class RouterAdapters:
    """Keeps each version for as long as the catalog names it, or something holds it."""

    def __init__(self) -> None:
        self.catalog = AdapterCatalog()
        # Changed in place, since the threads that parse requests look names up in it.
        self.by_name: dict[str, AdapterInfo] = {}
        self.versions: dict[str, AdapterVersion] = {}  # by digest
        self.changed = asyncio.Event()  # here, or in the nodes and what they store
        self._listed: set[str] = set()  # the catalog's digests
        self._holders = Counter[str]()

    @property
    def in_use(self) -> AdaptersInUse:
        """What nodes must keep for this router."""
        unlisted = self.versions.keys() - self._listed
        return AdaptersInUse(self.catalog.number, tuple(sorted(unlisted)))

    @property
    def size_bytes(self) -> int:
        return sum(version.size_bytes for version in self.versions.values())

    def adopt(self, catalog: AdapterCatalog) -> None:
        """Takes a catalog that is newer than the current one. New requests follow it at once."""
        if catalog.number <= self.catalog.number:
            return
        self.catalog = catalog
        by_name = {adapter.name: adapter for adapter in catalog.adapters}
        self.by_name.update(by_name)
        for name in self.by_name.keys() - by_name.keys():
            del self.by_name[name]
        self._listed = {adapter.digest for adapter in catalog.adapters}
        for adapter in catalog.adapters:
            self._add_version(adapter)
        for digest in list(self.versions):
            self._free_if_unused(digest)
        self.changed.set()

    def hold(self, adapter: AdapterInfo) -> None:
        """Keeps a version until `release`, here and on the nodes, even if it is unloaded."""
        self._add_version(adapter)
        self._holders[adapter.digest] += 1

    def release(self, adapter: AdapterInfo) -> None:
        self._holders[adapter.digest] -= 1
        if not self._holders[adapter.digest]:
            del self._holders[adapter.digest]
            self._free_if_unused(adapter.digest)

    def add_archive(self, archive: AdapterArchive) -> None:
        """Takes over an archive, and discards it unless its version lacks one."""
        if (version := self.versions.get(archive.digest)) and not version.archive:
            version.archive = archive
            self.changed.set()
        else:
            discard(archive)

    def _add_version(self, adapter: AdapterInfo) -> None:
        if (digest := adapter.digest) not in self.versions:
            self.versions[digest] = AdapterVersion(digest, adapter.rank, adapter.size_bytes)
            self.changed.set()

    def _free_if_unused(self, digest: str) -> None:
        if digest not in self._listed and digest not in self._holders:
            if archive := self.versions.pop(digest).archive:
                discard(archive)
            self.changed.set()


def discard(archive: AdapterArchive) -> None:
    """Closes an archive in a thread, since freeing a large file takes a while."""
    asyncio.get_running_loop().run_in_executor(None, archive.close)
