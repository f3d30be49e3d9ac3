"""Our own convolution kernels. Each .cu file lies beside the module that shapes its launch."""
