"""generate() at the speed of the layers: each step is a CUDA graph, and the host runs ahead."""
