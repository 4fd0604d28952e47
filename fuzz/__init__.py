"""A simulated model and device, for testing the real engine with no torch and no download."""

from creche.fuzz.device import SimulatedHardware
from creche.fuzz.engine import open_simulated_engine
from creche.fuzz.model import solo_tokens

__all__ = ["SimulatedHardware", "open_simulated_engine", "solo_tokens"]
