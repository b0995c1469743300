"""The KV store (`--kv-store`): its format, its backends, and the process that uses them.

Each rank has a *store process*, which does all the I/O and shares staging buffers with the rank.
So a hung file system or a crashing client library stops only that process, and the work for each
block does not compete with the engine for the GIL.
"""
