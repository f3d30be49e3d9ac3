/* The part of cuFFT that the FFT candidate calls. */

typedef int cufftHandle;
typedef int cufftResult;
typedef int cufftType;

cufftResult cufftCreate(cufftHandle *);
cufftResult cufftDestroy(cufftHandle);
cufftResult cufftSetAutoAllocation(cufftHandle, int);
cufftResult cufftMakePlanMany(cufftHandle, int rank, int *sizes, int *in_embed, int in_step,
    int in_distance, int *out_embed, int out_step, int out_distance, cufftType, int batch,
    size_t *workspace);
cufftResult cufftSetStream(cufftHandle, cudaStream_t);
cufftResult cufftSetWorkArea(cufftHandle, void *);
cufftResult cufftXtExec(cufftHandle, void *in, void *out, int direction);
