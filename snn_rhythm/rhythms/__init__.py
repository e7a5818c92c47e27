"""The square waves that say when each neuron is on."""
