"""The three ways in which users call the compiler: `compile`, `Sequential` and `Step`."""
