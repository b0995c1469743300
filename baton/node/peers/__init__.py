"""What a node does with other nodes in any role: grants, their pools, and reads of cached KV."""
