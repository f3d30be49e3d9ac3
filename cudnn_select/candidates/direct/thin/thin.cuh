// A thin layer joins a tensor of THIN channels to one of BROAD channels. On each axis, tap r joins
// the broad tensor's pixel p to the thin one's pixel p * stride + r * dilation - pad.
//
// Tensor cores take words: two 16-bit elements, or one float32. In a product of 16 rows by 8 words
// and 8 words by 8 columns, lane 4 * g + t holds words t and t + 4 of rows g and g + 8 and of
// column g, and the sums of those rows in columns 2 * t and 2 * t + 1. Any order of rows, columns
// and words will do, so each kernel picks the one that suits memory.

#include "element.cuh"

#undef KERNEL
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void

constexpr int WARPS = THREADS / 32, PER_WORD = 4 / sizeof(T), TAPS = TAPS_D * TAPS_H * TAPS_W;

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

struct Point {
    int d, h, w;
};

struct Sizes {
    Point thin, broad, pad;
    Divisor deep, down, across;  // tiles
    int tiles;
    int rows;     // of a tile, where that is not compiled in
    int aligned;  // whether each row of the broad tensor, channels first, starts at a multiple of 4
    int streams;  // whether the broad tensor is larger than L2
};

__device__ inline int weight_at(int broad, int tap, int thin) {
    return broad * W_BROAD + (MIRRORED ? TAPS - 1 - tap : tap) * W_TAP + thin * W_THIN;
}

template <int CHANNEL_COUNT> __device__ inline int element_at(Point size, int n, int channel, Point p) {
    if (LAST) return (((n * size.d + p.d) * size.h + p.h) * size.w + p.w) * CHANNEL_COUNT + channel;
    return (((n * CHANNEL_COUNT + channel) * size.d + p.d) * size.h + p.h) * size.w + p.w;
}

__device__ inline unsigned bits_if(bool wanted, const T *from) { return load_if<1>(wanted, from).words[0]; }

// Tensor cores would cut a float32 short, which biases sums.
__device__ inline unsigned rounded(unsigned word) { return PER_WORD == 1 ? round_to_tf32(word) : word; }

// N elements that lie `step` apart, or zeros from the `count`th on. Each load takes WIDTH of them.
template <int N, int WIDTH> __device__ inline Pack<N> load_run(const T *from, int step, int count) {
    Pack<N> run;
#pragma unroll
    for (int e = 0; e < N; e += WIDTH < PER_WORD ? PER_WORD : WIDTH) {
        const Pack<WIDTH> part = load_if<WIDTH>(e < count, from + e * step);
#pragma unroll
        for (int w = 0; w < part.WORDS; ++w) run.words[e / PER_WORD + w] = part.words[w];
        if (WIDTH < PER_WORD) run.words[e / 2] |= bits_if(e + 1 < count, from + (e + 1) * step) << 16;
    }
    return run;
}

// Finishes and stores N neighbouring sums. What `streams` leaves L2 first, and so spares the input.
template <int N>
__device__ inline void write(const Blend &blend, bool wanted, T *to, Real (&sums)[N], const Real (&shifts)[N], bool streams = false) {
    if constexpr (READS_OUT) {
        blend.mix(sums, shifts, to, wanted);
    } else {
#pragma unroll
        for (int e = 0; e < N; ++e) sums[e] = blend.mix(sums[e], shifts[e]);
    }
    const Pack<N> pack = narrow(sums);
    const unsigned *w = pack.words;
    if constexpr (Pack<N>::BYTES == 16) {
        if (wanted & streams) __stcs((uint4 *)to, uint4{w[0], w[1], w[2], w[3]});
    } else if constexpr (Pack<N>::BYTES == 8) {
        if (wanted & streams) __stcs((uint2 *)to, uint2{w[0], w[1]});
    }
    store_if(wanted & !(streams && pack.BYTES >= 8), to, pack);
}
