"""The Python client, for trainers and scripts. It loads torch only to send weights."""

from baton.client.cluster import Cluster
from baton.client.http import ClusterError
from baton.client.samples import Sample

__all__ = ["Cluster", "ClusterError", "Sample"]
