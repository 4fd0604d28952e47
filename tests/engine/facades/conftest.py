import threading

import pytest

from creche.fuzz import SimulatedHardware, open_simulated_engine


@pytest.fixture
def hardware(monkeypatch):
    """The faces open a simulated engine on this, in real time. None of their threads may outlast the test."""
    hardware = SimulatedHardware(step_ticks=1, tokens_per_tick=1000, num_blocks=1024)

    def open_engine(model, **options):
        return open_simulated_engine(hardware, **options)

    monkeypatch.setattr("creche.engine.startup.open_engine", open_engine)
    yield hardware
    for thread in threading.enumerate():
        if thread.name == "creche":
            thread.join(30)
            assert not thread.is_alive()
