"""A user's own recordings or datasets: finding, splitting and encoding them, and a network to suit."""
