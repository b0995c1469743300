"""`baton plan`: which nodes to run on some GPUs, for a workload and its latency targets."""
