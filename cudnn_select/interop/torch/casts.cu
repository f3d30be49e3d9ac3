// Between parameters kept as Real and their copies as T.

#include "element.cuh"

constexpr int EACH = 4;

struct Counts {
    int first, second;
};

// Narrows `in` into `out`, and `other` into where the bias pointer says.
KERNEL narrow_both(Operands o, Counts s) {
    Real values[EACH];
#pragma unroll
    for (int e = 0; e < EACH; ++e) {
        const int i = (blockIdx.x * EACH + e) * THREADS + threadIdx.x;
        if (i < s.first + s.second)
            values[e] = i < s.first ? ((const Real *)o.in)[i] : ((const Real *)o.other)[i - s.first];
    }
#pragma unroll
    for (int e = 0; e < EACH; ++e) {
        const int i = (blockIdx.x * EACH + e) * THREADS + threadIdx.x;
        if (i < s.first) o.out[i] = narrow(values[e]);
        else if (i < s.first + s.second) ((T *)o.bias)[i - s.first] = narrow(values[e]);
    }
}

KERNEL widen_all(Operands o, Counts s) {
    Real values[EACH];
#pragma unroll
    for (int e = 0; e < EACH; ++e) {
        const int i = (blockIdx.x * EACH + e) * THREADS + threadIdx.x;
        if (i < s.first) values[e] = widen(o.in[i]);
    }
#pragma unroll
    for (int e = 0; e < EACH; ++e) {
        const int i = (blockIdx.x * EACH + e) * THREADS + threadIdx.x;
        if (i < s.first) ((Real *)o.out)[i] = values[e];
    }
}
