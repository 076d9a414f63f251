"""Everything that runs a model through llama.cpp: the binding, the cache, heads and the first-use check."""
