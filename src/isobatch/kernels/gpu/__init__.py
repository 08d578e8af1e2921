"""The kernels for NVIDIA GPUs, in Triton. Importing any of these modules needs the extra [gpu]."""
