"""`isobatch bench --gpu`: checks and timings of the GPU's code, on random weights."""
