"""The engine: requests, memory, scheduling, the device and the models."""
