"""The boundary between the engine and the model, and both of its sides."""
