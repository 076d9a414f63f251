"""llama.cpp's models, contexts and tokenizers as Python objects."""
