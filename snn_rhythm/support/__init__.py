"""Helpers that know nothing of rhythms."""
