"""Adapters for snnTorch, Norse and SpikingJelly, found through the `snn_rhythm.adapters` entry points."""
