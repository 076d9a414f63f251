"""CPU kernels, generated with llvmlite, that give a token the same result at every batch width."""
