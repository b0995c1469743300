"""What clients are sent, in OpenAI's shapes."""
