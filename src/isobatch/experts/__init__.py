"""Where experts run. Routing and the sum over choices stay in the layer."""
