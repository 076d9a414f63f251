"""The real model that the tests download."""

SMALL_REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
