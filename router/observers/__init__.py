"""Metrics, traces and the log of requests. Each is a `RequestObserver`."""
