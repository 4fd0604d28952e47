"""Structured output: what can be asked for, and compiling it with llguidance."""
