"""What several test modules share."""

import os

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_GPU = os.environ.get("CRECHE_TEST_GPU") == "1"  # else tests see no GPU, and Triton's kernels are interpreted
