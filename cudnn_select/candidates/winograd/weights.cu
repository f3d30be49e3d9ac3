// A block scales one filter and transforms it. `out` is [planes, filters, other taps, channels],
// and `sums` gets the scales.

#include "tiles.cuh"

struct Filters {
    Divisor vectors;    // of channels
    Divisor others[3];  // the taps on each axis that is left as it is, and else 1
    int taps[3];
};

// Between its L2 norm and a few times that, with no square that could overflow.
__device__ inline int exponent_of_norm(const T *filter, int vectors) {
    __shared__ float sums[THREADS], peaks[THREADS];
    float sum = 0, peak = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < vectors; i += THREADS) {
        const Pack<VECTOR> pack = load_if<VECTOR>(true, filter + i * VECTOR);
#pragma unroll
        for (int e = 0; e < VECTOR; ++e) sum += fabsf(pack[e]), peak = fmaxf(peak, fabsf(pack[e]));
    }
    sums[threadIdx.x] = sum, peaks[threadIdx.x] = peak;
    for (int distance = THREADS / 2; distance; distance /= 2) {
        __syncthreads();
        if (threadIdx.x < distance) {
            sums[threadIdx.x] += sums[threadIdx.x + distance];
            peaks[threadIdx.x] = fmaxf(peaks[threadIdx.x], peaks[threadIdx.x + distance]);
        }
    }
    __syncthreads();
    return (exponent_of(sums[0]) + exponent_of(peaks[0])) / 2;
}

KERNEL winograd_weights(Operands o, Filters s) {
    const int channels = s.vectors.value * VECTOR, all = s.taps[0] * s.taps[1] * s.taps[2] * s.vectors.value;
    const int count = s.others[0].value * s.others[1].value * s.others[2].value * s.vectors.value;
    const T *filter = o.in + Wide(blockIdx.x) * all * VECTOR;
    const float scale = scale_for(exponent_of_norm(filter, all));
    if (threadIdx.x == 0) ((float *)o.sums)[blockIdx.x] = scale;
    for (int own = threadIdx.x; own < count; own += THREADS) {
        int rest = own;
        const int channel = s.vectors.pop(rest) * VECTOR;
        const int x = s.others[2].pop(rest), y = s.others[1].pop(rest), z = rest;
        float values[VECTOR][PLANES];
#pragma unroll
        for (int i = 0; i < PLANES; ++i) {
            const int dz = i / (PY * PX), dy = i / PX % PY, dx = i % PX;
            const int tap = ((z + dz) * s.taps[1] + y + dy) * s.taps[2] + x + dx;
            Pack<VECTOR> pack = {};
            if (dz < 3 && dy < 3 && dx < 3) pack = load_if<VECTOR>(true, filter + tap * channels + channel);
#pragma unroll
            for (int e = 0; e < VECTOR; ++e) values[e][i] = scale * pack[e];
        }
#pragma unroll
        for (int e = 0; e < VECTOR; ++e) {
            ALONG_EACH_AXIS(filter, values[e]);
        }
#pragma unroll
        for (int i = 0; i < PLANES; ++i) {
            Halves plane;
#pragma unroll
            for (int w = 0; w < Halves::WORDS; ++w) plane.words[w] = floats_to_halves(values[2 * w][i], values[2 * w + 1][i]);
            Half *to = (Half *)o.out + ((Wide(i) * gridDim.x + blockIdx.x) * count + own) * VECTOR;
            store_words<2 * VECTOR>(true, to, plane.words);
        }
    }
}
