"""Turns a choice's tokens into text, and that text into ordered events."""
