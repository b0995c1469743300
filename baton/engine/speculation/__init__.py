"""The scheduler's half of speculative decoding: which drafts a step has, and which are accepted.

A method is a `Drafter` here, and a line in `registry.py`. If it computes its drafts on the device,
it also has a `Proposer` in `baton/worker/proposers/`, and a line in
`baton/worker/extensions/registry.py`.
"""
