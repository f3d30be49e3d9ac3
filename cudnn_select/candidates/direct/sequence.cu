// Depthwise convolution of channels-first sequences, at stride 1. A thread takes ROUNDS vectors of
// outputs, and reads the aligned vectors that hold their windows; neighbours share those through L1.
//
// Macros: TAPS, FLIP, VECTOR, ROUNDS, and SKIP, the elements of the first vector before the window.

#include "element.cuh"

struct Sequence {
    int count;      // of vectors to write
    int in_size;    // a row's vectors
    int lead;       // vectors from the first that is read to the one that is written
    Divisor out_size, channels;
};

constexpr int REACH = (SKIP + TAPS + 2 * VECTOR - 2) / VECTOR;

KERNEL convolve(Operands o, Sequence s) {
    const int first = blockIdx.x * ROUNDS * THREADS + threadIdx.x;
    Pack<VECTOR> inputs[ROUNDS][REACH];
    int channels[ROUNDS];
    // Every load is under way before the first sum waits for one.
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
        int row = min(first + round * THREADS, s.count - 1);
        const int start = s.out_size.pop(row) - s.lead;
        channels[round] = s.channels.remainder(row);
#pragma unroll
        for (int j = 0; j < REACH; ++j) {
            const T *from = o.in + (row * s.in_size + start + j) * VECTOR;
            inputs[round][j] = load_if<VECTOR>(inside(start + j, s.in_size), from);
        }
    }
    const Blend blend(o);
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
        Real sums[VECTOR] = {}, shifts[VECTOR];
        const T *weights = o.other + channels[round] * TAPS;
#pragma unroll
        for (int t = 0; t < TAPS; ++t) {
            const Real weight = load_if<1>(true, weights + (FLIP ? TAPS - 1 - t : t))[0];
#pragma unroll
            for (int e = 0; e < VECTOR; ++e)
                sums[e] += inputs[round][(SKIP + e + t) / VECTOR][(SKIP + e + t) % VECTOR] * weight;
        }
        const int i = first + round * THREADS;
        T *const out = o.out + i * VECTOR;
        if (blend.needed()) {
            const Real shift = blend.shift(channels[round]);
#pragma unroll
            for (int e = 0; e < VECTOR; ++e) shifts[e] = shift;
            blend.mix(sums, shifts, out, i < s.count);
        }
        store_if(i < s.count, out, narrow(sums));
    }
}
