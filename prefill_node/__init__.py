"""The prefill role: take a grant, compute, push, commit."""
