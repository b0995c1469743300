"""Logits rules: whatever changes a sequence's logits before its token is drawn."""
