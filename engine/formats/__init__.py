"""How each model writes its reasoning and its tool calls, and reading them out of an answer."""
