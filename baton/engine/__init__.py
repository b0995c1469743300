"""Decides what each step computes: the scheduler, sequences and steps. No roles or tensors."""
