"""The decode role: reserve, grant, receive, generate."""
