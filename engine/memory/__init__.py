"""KV blocks and who holds them. Synchronous: no trio, clock or torch."""
