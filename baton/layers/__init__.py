"""The layers that model families are built from. Only they call kernels.

A model is built whole on the meta device, so its weights have shapes and no memory. Then
`shard_weights` leaves each layer with one rank's part, `quantize` changes how that part is stored,
and the loader allocates and fills it.
"""
