"""Images and video in the router: fetched, checked, and turned into placeholder tokens."""
