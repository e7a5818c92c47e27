"""Keeps a model's plans, finds one that holds for a call, and runs it."""
