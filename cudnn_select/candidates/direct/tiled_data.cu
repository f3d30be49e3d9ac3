// The forward pass and, with BACKWARD, the data gradient. STAGED keeps a block's weights in
// shared memory, channels last; it needs a channel multiplier of 1.

#include "tiled.cuh"

// How many inputs a tile reads along an axis, and how far they move from tile to tile.
__device__ constexpr int reach(int tile, int taps, int stride) {
    return BACKWARD ? (taps - 1) / stride + tile / stride : (tile - 1) * stride + taps;
}

__device__ constexpr int advance(int tile, int stride) {
    return BACKWARD ? tile / stride : tile * stride;
}

// The tap that joins an output of a tile to an input; out of range if none does.
__device__ constexpr int tap(int output, int input, int taps, int stride) {
    return BACKWARD ? output - stride * (input - (taps - 1) / stride) : input - output * stride;
}

constexpr int REACH_U = reach(TILE_U, TAPS_U, STRIDE_U), REACH_V = reach(TILE_V, TAPS_V, STRIDE_V);
constexpr int UNROLL_V = TAPS <= 9 ? REACH_V : 1;

struct alignas(VECTOR * sizeof(Real) < 16 ? VECTOR * sizeof(Real) : 16) Reals {
    Real at[VECTOR];
};

KERNEL convolve(Operands o, Depthwise s) {
    const Share share(s);
#if STAGED
    DYNAMIC_SHARED(shared);
    Reals *staged = (Reals *)shared;
    const int pitch = s.lanes.value | 1, first_channel = share.channel - share.lane * VECTOR;
    const int count = min(s.lanes.value * VECTOR, s.channels.value - first_channel) * TAPS;
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += blockDim.x)
        staged[i % TAPS * pitch + i / TAPS / VECTOR].at[i / TAPS % VECTOR] =
            load_if<1>(true, o.other + (first_channel * TAPS + i))[0];
    __syncthreads();
#endif
    const Blend blend(o);
    for (int tile = share.first; tile < share.end; tile += s.down) {
        int n = tile;
        const int tv = s.tiles_v.pop(n), tu = s.tiles_u.pop(n);
        const int channel = CHANNELS_LAST ? share.channel : s.channels.pop(n);
        const int u = s.in_u + tu * advance(TILE_U, STRIDE_U);
        const int v = s.in_v + tv * advance(TILE_V, STRIDE_V);
        const Line<REACH_U> reading(s.in, u);
        Real sums[TILE_V][TILE_U][VECTOR] = {};
        const int copies = BACKWARD && !STAGED ? s.multiplier.value : 1;
        for (int copy = 0; copy < copies; ++copy) {
            const int k = channel * copies + copy;
            const int offset = s.in.at(n, BACKWARD || STAGED ? k : s.multiplier.quotient(k), u, v);
            Pack<VECTOR> line[REACH_U];
            reading.load(line, o.in + offset, v);
#pragma unroll UNROLL_V
            for (int i = 0; i < REACH_V; ++i) {
                Reals inputs[REACH_U];
#pragma unroll
                for (int j = 0; j < REACH_U; ++j)
#pragma unroll
                    for (int e = 0; e < VECTOR; ++e) inputs[j].at[e] = line[j][e];
                // The next line travels while this one is summed.
                if (i + 1 < REACH_V)
                    reading.load(line, o.in + (offset + (i + 1) * s.in.stride_v), v + i + 1);
#pragma unroll
                for (int p = 0; p < TILE_V; ++p) {
                    const int r = tap(p, i, TAPS_V, STRIDE_V);
                    if (!inside(r, TAPS_V)) continue;
#pragma unroll
                    for (int t = 0; t < TAPS_U; ++t) {
                        const int place = s.first_tap + r * s.tap_v + t * s.tap_u;
#if STAGED
                        const Reals weight = staged[place * pitch + share.lane];
#else
                        const Reals weight = {load_if<1>(true, o.other + (k * TAPS + place))[0]};
#endif
#pragma unroll
                        for (int q = 0; q < TILE_U; ++q) {
                            if (BACKWARD && (q - t) % STRIDE_U) continue;
                            const int j = BACKWARD ? (q - t) / STRIDE_U + (TAPS_U - 1) / STRIDE_U
                                                   : q * STRIDE_U + t;
#pragma unroll
                            for (int e = 0; e < VECTOR; ++e)
                                sums[p][q][e] += inputs[j].at[e] * weight.at[e];
                        }
                    }
                }
            }
        }

        const int out_u = s.out_u + tu * TILE_U, out_v = s.out_v + tv * TILE_V;
        const Line<TILE_U> writing(s.out, out_u);
        T *const out = o.out + s.out.at(n, channel, out_u, out_v);
        if (blend.needed()) {
            Reals bias;
#pragma unroll
            for (int e = 0; e < VECTOR; ++e) bias.at[e] = blend.shift(channel + e);
#pragma unroll
            for (int p = 0; p < TILE_V; ++p)
#pragma unroll
                for (int q = 0; q < TILE_U; ++q)
                    blend.mix(sums[p][q], bias.at, writing.at(out + p * s.out.stride_v, q),
                              writing.holds(q, out_v + p));
        }
#pragma unroll
        for (int p = 0; p < TILE_V; ++p)
#pragma unroll
            for (int q = 0; q < TILE_U; ++q)
                store_if(writing.holds(q, out_v + p), writing.at(out + p * s.out.stride_v, q),
                         narrow(sums[p][q]));
    }
}
