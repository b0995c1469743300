"""Images and video in a router: fetched, checked and counted, and kept for nodes that want them."""
