/* The CUDA driver calls that CuPy does not wrap: for captured graphs, and for tensor maps. */

typedef struct CUstream_st *CUstream;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphNode_st *CUgraphNode;
typedef struct CUgraphExec_st *CUgraphExec;
typedef struct CUfunc_st *CUfunction;
typedef struct CUkern_st *CUkernel;
typedef struct CUctx_st *CUcontext;
typedef struct CUuserObject_st *CUuserObject;
typedef struct CUtensorMap_st CUtensorMap;
typedef void (*CUhostFn)(void *);

typedef int CUresult;
typedef int CUstreamCaptureStatus;
typedef int CUstreamCaptureMode;
typedef int CUtensorMapDataType;
typedef int CUtensorMapInterleave;
typedef int CUtensorMapSwizzle;
typedef int CUtensorMapL2promotion;
typedef int CUtensorMapFloatOOBfill;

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
CUresult cuTensorMapEncodeTiled(CUtensorMap *, CUtensorMapDataType, uint32_t rank, void *address,
    const uint64_t *shape, const uint64_t *strides, const uint32_t *box, const uint32_t *steps,
    CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill);
CUresult cuTensorMapReplaceAddress(CUtensorMap *, void *address);
