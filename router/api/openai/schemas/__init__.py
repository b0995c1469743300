"""What clients send. Each class is also its route's schema at /docs."""
