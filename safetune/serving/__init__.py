"""Talking to a loaded model: from a terminal, or through OpenAI's HTTP API."""
