/* The CUDA driver calls that CuPy does not wrap: they reach into captured graphs. */

typedef struct CUstream_st *CUstream;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphNode_st *CUgraphNode;
typedef struct CUgraphExec_st *CUgraphExec;
typedef struct CUfunc_st *CUfunction;
typedef struct CUkern_st *CUkernel;
typedef struct CUctx_st *CUcontext;
typedef struct CUuserObject_st *CUuserObject;
typedef void (*CUhostFn)(void *);

typedef int CUresult;
typedef int CUstreamCaptureStatus;
typedef int CUstreamCaptureMode;

typedef struct {
    CUfunction func;
    unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
    void **kernelParams, **extra;
    CUkernel kern;
    CUcontext ctx;
} CUDA_KERNEL_NODE_PARAMS_v2;

CUresult cuGetErrorName(CUresult, const char **);
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *);
CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus *, uint64_t *id, CUgraph *,
    const CUgraphNode **, size_t *);
CUresult cuUserObjectCreate(CUuserObject *, void *data, CUhostFn destroy, unsigned references,
    unsigned flags);
CUresult cuGraphRetainUserObject(CUgraph, CUuserObject, unsigned references, unsigned flags);
CUresult cuGraphKernelNodeGetParams_v2(CUgraphNode, CUDA_KERNEL_NODE_PARAMS_v2 *);
CUresult cuGraphExecKernelNodeSetParams_v2(CUgraphExec, CUgraphNode,
    const CUDA_KERNEL_NODE_PARAMS_v2 *);
