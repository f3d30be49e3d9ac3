/* The CUDA driver calls that CuPy does not wrap: they tie objects to a captured graph's life. */

typedef struct CUstream_st *CUstream;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphNode_st *CUgraphNode;
typedef struct CUuserObject_st *CUuserObject;
typedef void (*CUhostFn)(void *);

typedef int CUresult;
typedef int CUstreamCaptureStatus;
typedef int CUstreamCaptureMode;

CUresult cuGetErrorName(CUresult, const char **);
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *);
CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus *, uint64_t *id, CUgraph *,
    const CUgraphNode **, size_t *);
CUresult cuUserObjectCreate(CUuserObject *, void *data, CUhostFn destroy, unsigned references,
    unsigned flags);
CUresult cuGraphRetainUserObject(CUgraph, CUuserObject, unsigned references, unsigned flags);
