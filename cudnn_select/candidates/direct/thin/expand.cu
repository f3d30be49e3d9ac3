// Writes the broad tensor from the thin one: pixels by words, times words by channels.
//
// A block keeps the weights of CHANNELS channels in shared memory, as lanes will hold them, and
// goes from tile to tile. The grid's second axis is the rest of the channels.

#include "window.cuh"

constexpr int STEPS = ceil_div(WORDS, 8), OWN_PIXELS = PIXELS / WARPS / 8, OWN_CHANNELS = CHANNELS / 4;
constexpr int RUN = LAST ? 1 : 4;  // neighbouring pixels among a lane's sums

struct Shared {
    uint2 weights[STEPS][CHANNELS / 8][32];
    int2 offsets[STEPS][4];
    uint2 masks[STEPS][4];  // of the terms that exist, since a weight of zero would not stop a NaN
    float shifts[4][OWN_CHANNELS];
    unsigned window[WINDOW_WORDS];
};

// A lane's sums are VECTOR neighbouring channels at a time.
__device__ inline int channel_of(int t, unsigned v) { return blockIdx.y * CHANNELS + (v / VECTOR * 4 + t) * VECTOR + v % VECTOR; }
__device__ inline bool exists(int channel) { return BROAD % CHANNELS == 0 || channel < BROAD; }

__device__ inline void prepare(const Operands &o, const Blend &blend, Shared &shared) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    constexpr int ROUNDS = ceil_div(2 * STEPS, WARPS), AT_ONCE = ROUNDS < 3 ? ROUNDS : 3;
#pragma unroll AT_ONCE
    for (int round = 0; round < ROUNDS; ++round) {
        // Spare warps repeat the last one's work: with no branch, all the loads go out together.
        const int i = min(round * WARPS + int(threadIdx.x / 32), 2 * STEPS - 1), word = i * 4 + t;
        unsigned words[CHANNELS / 8] = {}, mask = 0;
#pragma unroll
        for (int half = 0; half < PER_WORD; ++half) {
            const Term term(word, half);
            if (term.exists) mask |= PER_WORD == 1 ? ~0u : 0xffffu << 16 * half;
#pragma unroll
            for (int n = 0; n < CHANNELS / 8; ++n) {
                const int k = channel_of(g / 2, 2 * n + g % 2);
                words[n] |= bits_if(term.exists && exists(k), o.other + weight_at(k, term.tap, term.channel)) << 16 * half;
            }
        }
#pragma unroll
        for (int n = 0; n < CHANNELS / 8; ++n) (&shared.weights[i / 2][n][4 * g + t].x)[i % 2] = rounded(words[n]);
        if (!g) (&shared.offsets[i / 2][t].x)[i % 2] = Term(word, 0).offset;
        if (!g) (&shared.masks[i / 2][t].x)[i % 2] = mask;
    }
    for (int i = threadIdx.x; i < CHANNELS; i += THREADS) {
        const int k = channel_of(i % 4, i / 4);
        shared.shifts[i % 4][i / 4] = k < BROAD ? blend.shift(k) : 0;
    }
    Window::clear(shared.window);
}

// Trades values within each four lanes, so that lane t has the t-th of each.
__device__ inline void transpose(float (&values)[4]) {
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2)
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (i & bit) continue;
            const bool upper = threadIdx.x & bit;
            const float got = __shfl_xor_sync(~0u, upper ? values[i] : values[i + bit], bit);
            values[i] = upper ? got : values[i], values[i + bit] = upper ? values[i + bit] : got;
        }
}

// RAGGED rows do not start on 16 bytes. A warp then stores 32 pixels of one channel at a time,
// since a sector that is written in parts is slow.
template <bool RAGGED> __device__ inline void work(const Operands &o, const Sizes &s, const Blend &blend, const Shared &shared, Tile tile) {
    const int lane = threadIdx.x % 32, t = lane % 4;
    const int first = threadIdx.x / 32 * 8 * OWN_PIXELS + lane / 4 * RUN;
    const auto further = [](int j) { return j / RUN * 8 * RUN + j % RUN; };
    float sums[OWN_PIXELS / 2][CHANNELS / 8][4] = {};
    constexpr int UNROLLED = STEPS <= 5 ? STEPS : 2;
#pragma unroll UNROLLED
    for (int step = 0; step < STEPS; ++step) {
        const int2 offsets = shared.offsets[step][t];
        const unsigned *low = shared.window + start_of(first) + offsets.x, *high = shared.window + start_of(first) + offsets.y;
        // Only a run that ends within a word, and the last step, hold pixels from outside the window.
        const bool masked = TAPS_W * PADDED % PER_WORD || (WORDS % 8 && step == STEPS - 1);
        const uint2 mask = masked ? shared.masks[step][t] : uint2{~0u, ~0u};
        unsigned left[OWN_PIXELS / 2][4];
#pragma unroll
        for (int j = 0; j < OWN_PIXELS; ++j) {
            left[j / 2][j % 2] = low[start_of(further(j))] & mask.x;
            left[j / 2][2 + j % 2] = high[start_of(further(j))] & mask.y;
        }
#pragma unroll
        for (int n = 0; n < CHANNELS / 8; ++n) {
            const uint2 both = shared.weights[step][n][lane];
            const unsigned right[] = {both.x, both.y};
#pragma unroll
            for (int m = 0; m < OWN_PIXELS / 2; ++m) multiply_add(sums[m][n], left[m], right);
        }
    }

    const int plane = LAST ? 1 : s.broad.d * s.broad.h * s.broad.w;
    const Point own = tile[spot(first + RAGGED * t)];
#pragma unroll
    for (int j = 0; j < OWN_PIXELS; j += RUN) {
        const Point more = spot(further(j)), p = {own.d + more.d, own.h + more.h, own.w + more.w};
        const bool there = (p.d < s.broad.d) & (p.h < s.broad.h) & (p.w < s.broad.w);
        T *const to = o.out + element_at<BROAD>(s.broad, tile.n, channel_of(RAGGED ? 0 : t, 0), p);
#pragma unroll
        for (int v = 0; v < OWN_CHANNELS; v += VECTOR) {
            float values[RAGGED ? 4 : RUN * VECTOR], shifts[RUN * VECTOR];
#pragma unroll
            for (int e = 0; e < RUN * VECTOR; ++e) {
                const int row = j + e % RUN, column = v + e % VECTOR;
                values[e] = sums[row / 2][column / 2][row % 2 * 2 + column % 2], shifts[e] = shared.shifts[t][column];
            }
            if constexpr (RAGGED) {
                transpose(values);
#pragma unroll
                for (int c = 0; c < 4; ++c) {
                    float value[] = {values[c]};
                    write(blend, there & exists(channel_of(c, v)), to + (4 * v + c) * plane, value, {shared.shifts[c][v]});
                }
            } else {
                write(blend, there & exists(channel_of(t, v)), to + 4 * v * plane, values, shifts, s.streams);
            }
        }
    }
}

KERNEL expand(Operands o, Sizes s) {
    DYNAMIC_SHARED(bytes);
    Shared &shared = *(Shared *)bytes;
    const Blend blend(o);
    Window next;
    next.fetch(o.in, s, Tile(s, blockIdx.x));
    prepare(o, blend, shared);
#pragma unroll 1
    for (int index = blockIdx.x; index < s.tiles; index += gridDim.x) {
        __syncthreads();
        next.put(shared.window);
        __syncthreads();
        if (index + gridDim.x < s.tiles) next.fetch(o.in, s, Tile(s, index + gridDim.x));
        if (!LAST && !s.aligned) work<!LAST>(o, s, blend, shared, Tile(s, index));
        else work<false>(o, s, blend, shared, Tile(s, index));
    }
}
