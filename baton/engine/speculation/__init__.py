"""Speculative decoding: guesses at a sequence's next tokens, which a step checks."""
