"""`Stack`, the weights and layers of a Boltzmann machine, and the inference that follows."""
