"""Runs steps with LoRA adapters: their slots on the device, and each token's slot."""
