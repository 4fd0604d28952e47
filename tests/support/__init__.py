"""What several test modules share."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
