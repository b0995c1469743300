"""Model families, their shared layers, and weight loading."""
