"""What layers remember of earlier tokens: its shapes and types, and how it is laid out in blocks."""
