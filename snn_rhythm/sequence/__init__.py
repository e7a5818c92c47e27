"""Runs layers over a sequence in a plain loop. This defines the results, and uses nothing of the compiler."""
