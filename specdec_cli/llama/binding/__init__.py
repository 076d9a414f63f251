"""llama.cpp's models, contexts and tokenizers as Python objects. Only this package imports `llama_cpp`."""
