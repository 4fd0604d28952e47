"""Models that give a vector for a prompt: encoders, and decoders without their head."""
