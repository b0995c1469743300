"""Finds or downloads a model, and reads everything in it but the weights."""
