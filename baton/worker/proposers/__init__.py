"""The device half of the speculative methods that compute their drafts with a model."""
