"""OpenAI's request bodies. Each is its route's schema at /docs, and makes a neutral request."""
