"""The memory meter, the leak guard, and the message for running out of memory."""
