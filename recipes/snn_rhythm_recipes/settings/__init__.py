"""Reads settings from presets, files and the command line, and checks them."""
