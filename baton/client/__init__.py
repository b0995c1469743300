"""The Python client, for trainers and scripts. It loads torch only to send weights."""

from baton.client.cluster import Cluster
from baton.client.http import ClusterError
from baton.client.samples import Sample
from baton.core.cache_report import CacheReport

__all__ = ["CacheReport", "Cluster", "ClusterError", "Sample"]
