// The gradient of a bias. A tensor is seen as [outer, channels, inner], of any size.

#include "element.cuh"

struct Channels {
    Wide outer, inner;
    Divisor channels;
    Divisor inner32;  // valid if the tensor has fewer than 2^31 elements
    int small, lanes;
};

// Each kernel writes one row of partial sums for each blockIdx.y, in a fixed order.

// inner is 1: `lanes` threads lie across the channels, and the others down the rows.
KERNEL sum_rows(Operands o, Channels s) {
    __shared__ Real sums[VECTOR][THREADS];
    const int down = THREADS / s.lanes, lane = threadIdx.x % s.lanes, row = threadIdx.x / s.lanes;
    const int channels = s.channels.value, channel = (blockIdx.x * s.lanes + lane) * VECTOR;
    const bool active = row < down && channel < channels;
    Real sum[VECTOR] = {};
    if (active) {
#pragma unroll 4
        for (Wide r = blockIdx.y * down + row; r < s.outer; r += gridDim.y * down) {
            const Pack<VECTOR> values = load<VECTOR>(o.in + (r * channels + channel));
#pragma unroll
            for (int e = 0; e < VECTOR; ++e) sum[e] += values[e];
        }
    }
#pragma unroll
    for (int e = 0; e < VECTOR; ++e) sums[e][threadIdx.x] = sum[e];
    __syncthreads();
    if (!active) return;
    for (int e = row; e < VECTOR; e += down) {
        Real total = 0;
        for (int r = 0; r < down; ++r) total += sums[e][r * s.lanes + lane];
        ((Real *)o.out)[Wide(blockIdx.y) * channels + channel + e] = total;
    }
}

// A block takes a share of one channel's planes.
KERNEL sum_planes(Operands o, Channels s) {
    __shared__ Real sums[THREADS];
    Real sum = 0;
    const Wide step = Wide(gridDim.y) * THREADS * VECTOR;
#pragma unroll 4
    for (Wide i = (blockIdx.y * THREADS + threadIdx.x) * VECTOR; i < s.outer * s.inner; i += step) {
        const Wide n = s.small ? s.inner32.quotient(i) : i / s.inner;
        const Wide offset = i + (n * (s.channels.value - 1) + blockIdx.x) * s.inner;
        const Pack<VECTOR> values = load<VECTOR>(o.in + offset);
#pragma unroll
        for (int e = 0; e < VECTOR; ++e) sum += values[e];
    }
    sum = block_sum(sum, sums);
    if (threadIdx.x == 0) ((Real *)o.out)[Wide(blockIdx.y) * s.channels.value + blockIdx.x] = sum;
}

// The same for one part of a complex channel.
KERNEL sum_pairs(Operands o, Channels s) {
    __shared__ Real sums[THREADS];
    Real sum = 0;
    for (Wide i = blockIdx.y * THREADS + threadIdx.x; i < s.outer * s.inner; i += Wide(gridDim.y) * THREADS) {
        const Wide offset = i + (i / s.inner * (s.channels.value - 1) + blockIdx.x / 2) * s.inner;
        sum += widen(o.in[2 * offset + blockIdx.x % 2]);
    }
    sum = block_sum(sum, sums);
    if (threadIdx.x == 0) ((Real *)o.out)[Wide(blockIdx.y) * gridDim.x + blockIdx.x] = sum;
}
