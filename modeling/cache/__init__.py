"""The KV cache, and which keys each token sees."""
