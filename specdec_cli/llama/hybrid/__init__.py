"""Hybrids of attention and recurrent layers, run with a memory of our own in place of llama.cpp's."""
