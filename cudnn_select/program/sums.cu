// Sums of partial results, held as Real and added in a fixed order.

#include "element.cuh"

struct Partials {
    Wide count;
    int parts, lane_bits;
};

// out = the blend of the sum of `parts` rows. With no rows that is beta * out.
KERNEL sum_partials(Operands o, Partials s) {
    __shared__ Real sums[THREADS];
    const int lanes = 1 << s.lane_bits, lane = threadIdx.x & (lanes - 1);
    const int row = threadIdx.x >> s.lane_bits, down = THREADS >> s.lane_bits;
    const Wide index = Wide(blockIdx.x) * lanes + lane;
    Real sum = 0;
    if (index < s.count) {
#pragma unroll 4
        for (int part = row; part < s.parts; part += down)
            sum += ((const Real *)o.in)[part * s.count + index];
    }
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (row || index >= s.count) return;
    for (int r = 1; r < down; ++r) sum += sums[r * lanes + lane];
    o.out[index] = Blend(o)(sum, o.out + index, 0);
}
