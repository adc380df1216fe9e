"""The CUDA kernels' own source, compiled for the host and run on host memory."""
