"""What one rank does with its device: it runs steps, samples tokens, and holds the weights."""
