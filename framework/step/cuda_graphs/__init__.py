"""Updates as CUDA graphs."""
