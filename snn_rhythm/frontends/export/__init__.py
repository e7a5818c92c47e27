"""Makes one step of a network into a pure function of an input and a flat state, for exporters."""
