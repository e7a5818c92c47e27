"""From the calls of one step to the arithmetic of a kernel, forward and backward."""
