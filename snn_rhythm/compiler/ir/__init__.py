"""The forms that a model takes in the compiler: a graph of calls, scalar programs, and a circuit."""
