"""The `snn-rhythm` command."""
