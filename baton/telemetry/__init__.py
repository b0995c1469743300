"""Metrics, traces and logs, and the watching of processes on this host."""
