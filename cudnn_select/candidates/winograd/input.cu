// The input's scale, and its transform into a matrix for each plane, with a row for each cell.

#include "slab.cuh"

// A block looks at THREADS places of a sample. The scale suits what is large there, but not the
// very largest, so that a bright pixel sends only its own tiles to the direct sum.
// `other` has the filters' scales.
KERNEL survey(Operands o, Slab s) {
    __shared__ int exponents[THREADS], chosen;
    unsigned bits = threadIdx.x;
    const auto any_below = [&](int end) {
        bits = (bits ^ bits >> 15) * 0x2c1b3c6du + 0x9e3779b9u;
        return int(__umulhi((bits ^ bits >> 13) * 0x297a2d39u, end));
    };
    int at[3];
#pragma unroll
    for (int d = 0; d < 3; ++d) at[d] = s.axes[d].lead + any_below(s.axes[d].size);
    const int channel = any_below(s.channels / VECTOR) * VECTOR;
    const Pixel pixel(o, s, blockIdx.x, at[0], at[1], at[2]);
    const Pack<VECTOR> pack = pixel.loaded(o, s, pixel.load<VECTOR>(channel), channel);
    int own = 0;
#pragma unroll
    for (int e = 0; e < VECTOR; ++e) own = max(own, exponent_of(pack[e]) % 255);
    exponents[threadIdx.x] = own, chosen = 127;
    __syncthreads();
    int nonzero = 0, above = 0, from_own = 0;
#pragma unroll 16
    for (const int each : exponents) nonzero += each > 0, above += each > own, from_own += each >= own;
    if (own && above <= nonzero / 16 && nonzero / 16 < from_own) chosen = own;
    __syncthreads();
    const float scale = scale_for(chosen - 1), *of_filters = (const float *)o.other;
    float *factors = (float *)o.out + factors_of(s, blockIdx.x);
    for (int k = threadIdx.x; k < s.filters; k += THREADS) factors[k] = 1 / scale / of_filters[k];
    if (threadIdx.x == 0) factors[s.filters] = scale;
}

#undef KERNEL
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, BLOCKS) void

constexpr unsigned NANS = ~0u;

// `sums` has the factors.
KERNEL winograd_input(Operands o, Slab s) {
    __shared__ bool has_values[THREADS], has_survived[THREADS];
    has_values[threadIdx.x] = has_survived[threadIdx.x] = false;
    __syncthreads();
    const Cell cell(s, s.channels);
    Half *const row = (Half *)o.out + Wide(cell.row) * s.channels + cell.channel;
    if (cell.exists) {
        const auto pixel = [&](int i) {
            return Pixel(o, s, cell.sample, cell.first[0] + i / (PY * PX), cell.first[1] + i / PX % PY, cell.first[2] + i % PX);
        };
        Pack<VECTOR> packs[PLANES];
#pragma unroll
        for (int i = 0; i < PLANES; ++i) packs[i] = pixel(i).load<VECTOR>(cell.channel);
#pragma unroll
        for (int z = 0; z < PZ; ++z) {
            if (HISTORY && cell.first[0] + z < s.axes[0].lead) continue;  // spares their exponentials
#pragma unroll
            for (int i = z * PY * PX; i < (z + 1) * PY * PX; ++i) packs[i] = pixel(i).loaded(o, s, packs[i], cell.channel);
        }
        const float scale = ((const float *)o.sums)[factors_of(s, min(cell.sample, s.samples - 1)) + s.filters];
        Halves planes[PLANES];
        unsigned read = 0, written = 0, overflows = 0;
#pragma unroll
        for (int w = 0; w < Halves::WORDS; ++w) {
            float pair[2][PLANES];
#pragma unroll
            for (int e = 0; e < 2; ++e) {
#pragma unroll
                for (int i = 0; i < PLANES; ++i) {
                    const float value = packs[i][2 * w + e];
                    read |= __float_as_uint(value), pair[e][i] = scale * value;
                }
                ALONG_EACH_AXIS(input, pair[e]);
            }
#pragma unroll
            for (int i = 0; i < PLANES; ++i) written |= planes[i].words[w] = floats_to_halves(pair[0][i], pair[1][i]);
        }
#pragma unroll
        for (int i = 0; i < PLANES * Halves::WORDS; ++i)
            overflows |= (planes[i % PLANES].words[i / PLANES] & 0x7c007c00) + 0x04000400;
        // Some of cuDNN's engines lose a -Inf, but none a NaN.
        if (ANY_SOLVER && overflows & 0x80008000) planes[0].words[0] = NANS;
#pragma unroll
        for (int i = 0; i < PLANES; ++i) store_words<2 * VECTOR>(true, row + i * s.plane, planes[i].words);
        if (read << 1) has_values[cell.place] = true;
        if ((written | written >> 16) & WELL_ABOVE_UNDERFLOW) has_survived[cell.place] = true;
    }
    __syncthreads();
    // The products of so faint a cell could be zeros, which would look right. NaN does not.
    const unsigned nans = NANS;
    store_words<4>(cell.exists && cell.lane == 0 && has_values[cell.place] && !has_survived[cell.place], row, &nans);
}
