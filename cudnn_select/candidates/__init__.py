"""The ways to run a problem: cuDNN's engines and algorithms, GEMM, our kernels, and rewrites."""
