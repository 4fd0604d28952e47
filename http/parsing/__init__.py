"""Splitting a chat answer into reasoning, content and tool calls, as it streams."""
