"""A request, from the door to its last token."""
