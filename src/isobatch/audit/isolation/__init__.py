"""Whether a later token, or another request, changes what a layer computes."""
