"""LoRA adapters as PEFT saves them: reading and checking them, without torch, into pieces for a worker."""
