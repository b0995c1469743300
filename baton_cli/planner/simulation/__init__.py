"""Simulates a cluster on a virtual clock. No model runs here."""
