"""The places outside the device that keep evicted KV blocks, as the scheduler sees them."""
