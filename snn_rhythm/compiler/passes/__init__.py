"""Rewrites a recorded graph into one whose loops a kernel can take."""
