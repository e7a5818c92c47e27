"""Adapters for snnTorch and Norse, found through the `snn_rhythm.adapters` entry points like any other plugin."""
