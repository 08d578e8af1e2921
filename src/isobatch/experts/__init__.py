"""Where experts run. Routing and the sum over slots stay in the layer."""
