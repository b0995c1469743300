"""OpenAI's Responses protocol: /v1/responses, and the routes of stored responses."""
