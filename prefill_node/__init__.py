"""The prefill role: take a grant, compute the prompt, push its KV, commit."""
