"""Logits processors: all that changes the logits of a sequence before its token is sampled."""
