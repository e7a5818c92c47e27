"""Chooses the rhythms for a whole model."""
