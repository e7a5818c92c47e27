"""Speech enhancement: the network, its data, its measures, and cleaning files."""
