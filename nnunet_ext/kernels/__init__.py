"""Hand-written kernels. Each has a counterpart in torch operators, which the tests hold it to."""
