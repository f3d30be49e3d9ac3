// The filter gradient. A thread sums TILE_V rows of taps over lines of TILE_U outputs; a block
// adds up its threads and writes one row of partial sums. No atomics, so the bits repeat.

#include "tiled.cuh"

constexpr int REACH_U = (TILE_U - 1) * STRIDE_U + TAPS_U;

KERNEL correlate(Operands o, Depthwise s) {
    const Share share(s);
    const int first_row = blockIdx.y * TILE_V, source = s.multiplier.quotient(share.channel);
    Real sums[TILE_V][TAPS_U][VECTOR] = {};
    for (int tile = share.first; tile < share.end; tile += s.down) {
        int n = tile;
        const int out_v = s.tiles_v.pop(n), out_u = s.tiles_u.pop(n) * TILE_U;
        const int u = s.in_u + out_u * STRIDE_U, v = s.in_v + out_v * STRIDE_V + first_row;
        Pack<VECTOR> gradient[TILE_U];
        const T *dy = o.other + s.out.at(n, share.channel, out_u, out_v);
        Line<TILE_U>(s.out, out_u).load(gradient, dy, out_v);
        const Line<REACH_U> reading(s.in, u);
        const int offset = s.in.at(n, source, u, v);
#pragma unroll
        for (int r = 0; r < TILE_V; ++r) {
            Pack<VECTOR> line[REACH_U];
            reading.load(line, o.in + (offset + r * s.in.stride_v), v + r);
#pragma unroll
            for (int q = 0; q < TILE_U; ++q)
#pragma unroll
                for (int t = 0; t < TAPS_U; ++t)
#pragma unroll
                    for (int e = 0; e < VECTOR; ++e)
                        sums[r][t][e] += gradient[q][e] * line[q * STRIDE_U + t][e];
        }
    }

    // With channels first a block has one channel, so each warp adds up its own threads first.
    DYNAMIC_SHARED(shared);
    Real *held = (Real *)shared;
    const int lanes = s.lanes.value, rows = CHANNELS_LAST ? s.down : s.down / 32;
    const int row = CHANNELS_LAST ? share.row : share.row / 32;
    const bool writes = CHANNELS_LAST ? share.active : share.row % 32 == 0;
    const int first_channel = share.channel - share.lane * VECTOR;
    Real *partial = (Real *)o.out + (Wide(share.part) * s.channels.value + first_channel) * TAPS;
#pragma unroll
    for (int r = 0; r < TILE_V; ++r) {
        if (first_row + r >= TAPS_V) break;
        if (r) __syncthreads();
#pragma unroll
        for (int t = 0; t < TAPS_U; ++t)
#pragma unroll
            for (int e = 0; e < VECTOR; ++e) {
                Real sum = sums[r][t][e];
#pragma unroll
                for (int distance = CHANNELS_LAST ? 0 : 16; distance; distance /= 2)
                    sum += __shfl_xor_sync(0xffffffff, sum, distance);
                if (writes) held[((row * lanes + share.lane) * VECTOR + e) * TAPS_U + t] = sum;
            }
        __syncthreads();
        const int count = min(lanes * VECTOR, s.channels.value - first_channel) * TAPS_U;
#pragma unroll 1
        for (int i = threadIdx.x; i < count; i += blockDim.x) {
            Real total = 0;
#pragma unroll 4
            for (int other = 0; other < rows; ++other) total += held[other * lanes * VECTOR * TAPS_U + i];
            const int place = s.first_tap + (first_row + r) * s.tap_v + i % TAPS_U * s.tap_u;
            partial[i / TAPS_U * TAPS + place] = total;
        }
    }
}
