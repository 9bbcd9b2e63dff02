"""What the tests share: tiny models, plain references, and ways to launch ranks."""
