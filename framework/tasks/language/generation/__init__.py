"""Text generation: choosing each next token, and the cache that makes it fast."""
