"""Communication between processes that hold tensors: rendezvous, collectives, CUDA IPC."""
