// For a few taps, staging costs more than it saves. A thread takes TILE_X outputs, ACROSS apart.

#include "stencil.cuh"

template <typename Read>
__device__ inline void add_taps(Value (&sums)[TILE_X], const Operands &o, const Stencil &s, int filter, int first, Read read) {
#pragma unroll
    for (int t = 0; t < REST; ++t) {
        const Value w = weight(o, s, filter, first + t, s.taps[0] * s.taps[1] * REST);
#pragma unroll
        for (int q = 0; q < TILE_X; ++q) {
            const Value value = read(t + q * ACROSS);
            if (!(SPARSE && w.is_zero())) add_product(sums[q], w, value);
        }
    }
}

KERNEL unstaged(Operands o, Stencil s) {
    int plane = blockIdx.x;
    const int filter = s.banks.pop(plane), x = s.tiles_x.pop(plane) * WIDTH + threadIdx.x % ACROSS;
    const int y = s.tiles_y.pop(plane) * HEIGHT + threadIdx.x / ACROSS, z = s.depth.pop(plane);
    const int channel = s.channels.remainder(plane) * s.multiplier + filter;
    if (y >= s.out[1]) return;
    const int x0 = x - s.lead[2];
    const bool clear = x0 >= 0 && x0 + (TILE_X - 1) * ACROSS + REST <= s.size[2];
    Value sums[TILE_X] = {};
    for (int tz = 0, tap = 0; tz < s.taps[0]; ++tz)
        for (int ty = 0; ty < s.taps[1]; ++ty, tap += REST) {
            const int from_z = within(z + tz - s.lead[0], s.size[0]), from_y = within(y + ty - s.lead[1], s.size[1]);
            const int row = ((plane * s.size[0] + from_z) * s.size[1] + from_y) * s.size[2];
            if (clear && (from_z | from_y) >= 0)
                add_taps(sums, o, s, channel, tap, [&](int i) { return read_value<IMAGE>(o.in, row + x0 + i); });
            else
                add_taps(sums, o, s, channel, tap, [&](int i) { return pixel(o, row, within(x0 + i, s.size[2]), from_y | from_z); });
        }
    const Blend blend(o);
    const int row = (((plane * s.multiplier + filter) * s.out[0] + z) * s.out[1] + y) * s.out[2];
#pragma unroll
    for (int q = 0; q < TILE_X; ++q)
        if (x + q * ACROSS < s.out[2]) write<1>(o, blend, row + x + q * ACROSS, sums + q, channel);
}
