"""Output heads, which turn the hidden states of a prompt into something other than a token."""
