// What the staged and the unstaged stencil share.

#include "edges.cuh"

constexpr int WIDTH = ACROSS * TILE_X, HEIGHT = THREADS / ACROSS * TILE_Y;

struct Stencil {
    int size[3], out[3], taps[3], lead[3];
    Divisor tiles_x, tiles_y, depth, banks, channels;
    Divisor pitch, tap_pitch;  // of a row in shared memory
    int multiplier, band, chunks, flip, conjugate;
    int segment;  // taps of a row that are staged at once
};

__device__ inline Value weight(const Operands &o, const Stencil &s, int filter, int tap, int all_taps) {
    Value w = read_value<WEIGHTS>(o.other, filter * all_taps + (s.flip ? all_taps - 1 - tap : tap));
    if (s.conjugate) w.conjugate();
    return is_negligible(w) ? Value{} : w;
}

// The fill, if `x` or `others` is negative.
__device__ inline Value pixel(const Operands &o, int row, int x, int others) {
    const bool held = (x | others) >= 0;
    const Value value = read_value<IMAGE>(o.in, held ? row + x : 0);
    return held ? value : fill_of(o);
}

template <int N>
__device__ inline void write(const Operands &o, const Blend &blend, int at, const Value *sums, int channel) {
    if (RESULT) return write_as<RESULT>(o.out, at, sums[0].at[0]);
    Real values[N * PARTS], shifts[N * PARTS];
#pragma unroll
    for (int e = 0; e < N * PARTS; ++e)
        values[e] = sums[e / PARTS].at[e % PARTS], shifts[e] = blend.shift(channel * PARTS + e % PARTS);
    T *const to = o.out + Wide(at) * PARTS;
    if (blend.needed()) blend.mix(values, shifts, to);
    store(to, narrow(values));
}
