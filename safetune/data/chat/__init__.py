"""Chat templates: how they are given a conversation, and which of their text the model should write."""
