/* The part of cuBLAS that the GEMM candidate calls. */

typedef struct cublasContext *cublasHandle_t;

typedef int cublasStatus_t;
typedef int cublasOperation_t;
typedef int cublasMath_t;
typedef int cublasComputeType_t;
typedef int cublasGemmAlgo_t;
typedef int cudaDataType;

const char *cublasGetStatusName(cublasStatus_t);
const char *cublasGetStatusString(cublasStatus_t);
cublasStatus_t cublasCreate_v2(cublasHandle_t *);
cublasStatus_t cublasDestroy_v2(cublasHandle_t);
cublasStatus_t cublasSetStream_v2(cublasHandle_t, cudaStream_t);
cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t, void *workspace, size_t);
cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t);
cublasStatus_t cublasGemmEx(cublasHandle_t, cublasOperation_t, cublasOperation_t,
    int m, int n, int k, const void *alpha,
    const void *a, cudaDataType, int lda,
    const void *b, cudaDataType, int ldb, const void *beta,
    void *c, cudaDataType, int ldc,
    cublasComputeType_t, cublasGemmAlgo_t);
cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t, cublasOperation_t, cublasOperation_t,
    int m, int n, int k, const void *alpha,
    const void *a, cudaDataType, int lda, long long stride_a,
    const void *b, cudaDataType, int ldb, long long stride_b, const void *beta,
    void *c, cudaDataType, int ldc, long long stride_c,
    int batches, cublasComputeType_t, cublasGemmAlgo_t);
