// The filter gradient: channels by pixels, times pixels by the elements of their words.
//
// The broad tensor goes straight from memory to registers. SIDES warps share the words of the same
// pixels, and the others take other pixels. Each block writes one row of float32 partial sums.

#include "window.cuh"

constexpr int OWN_CHANNELS = CHANNELS / 8, OWN_WORDS = ceil_div(WORDS, 8 * SIDES), TEAMS = WARPS / SIDES;
constexpr int HALVES = THIN == 1 && PADDED == 2 ? 1 : PER_WORD;  // of a word that can hold anything
constexpr int COLUMNS = OWN_WORDS * HALVES;
constexpr int TEAM_PIXELS = PIXELS / TEAMS;  // in batches of 16, of which a lane holds 4

__device__ inline int channel_of(int g, unsigned v) { return blockIdx.y * CHANNELS + (v / VECTOR * 8 + g) * VECTOR + v % VECTOR; }
__device__ constexpr int pixel_of(int t, int i) { return LAST ? t + 4 * i : 4 * t + i; }

__device__ inline unsigned halves(unsigned first, unsigned second, int which) {
    return __byte_perm(first, second, which ? 0x7632 : 0x5410);
}

// A lane's share of the broad tensor, for one batch.
template <int N = LAST ? OWN_CHANNELS : 4> struct Batch {
    Pack<N> runs[LAST ? 4 : OWN_CHANNELS];

    __device__ void fetch(const T *broad, const Sizes &s, Tile tile, int first) {
        const int g = threadIdx.x % 32 / 4;
#pragma unroll
        for (int i = 0; i < (LAST ? 4 : 1); ++i) {
            const Point own = tile[spot(first)], more = spot(pixel_of(0, i)), p = {own.d + more.d, own.h + more.h, own.w + more.w};
            const int room = (p.d < s.broad.d) & (p.h < s.broad.h) ? s.broad.w - p.w : 0;
            const T *from = broad + element_at<BROAD>(s.broad, tile.n, channel_of(g, 0), p);
            const auto count = [&](int v) { return BROAD % CHANNELS == 0 || channel_of(g, v) < BROAD ? room : 0; };
            if constexpr (LAST) {
#pragma unroll
                for (int v = 0; v < N; v += VECTOR) {
                    const Pack<VECTOR> part = load_if<VECTOR>(count(v) > 0, from + 8 * v);
#pragma unroll
                    for (int w = 0; w < part.WORDS; ++w) {
                        unsigned &word = runs[i].words[v / PER_WORD + w];
                        word = v % PER_WORD ? word | part.words[w] << 16 : part.words[w];
                    }
                }
            } else if (const int plane = s.broad.d * s.broad.h * s.broad.w; s.aligned) {
#pragma unroll
                for (int v = 0; v < OWN_CHANNELS; ++v) runs[v] = load_run<N, LAST ? 1 : N>(from + 8 * v * plane, 1, count(v));
            } else {
#pragma unroll
                for (int v = 0; v < OWN_CHANNELS; ++v) runs[v] = load_run<N, 1>(from + 8 * v * plane, 1, count(v));
            }
        }
    }

    // The `i`th word of a channel's pixels.
    __device__ unsigned word(int v, int i) const {
        if constexpr (!LAST) return rounded(runs[v].words[i]);
        else if constexpr (PER_WORD == 1) return rounded(runs[i].words[v]);
        else return halves(runs[2 * i].words[v / 2], runs[2 * i + 1].words[v / 2], v % 2);
    }
};

// Brings a tile's part of the broad tensor as far as L2.
__device__ inline void announce(const T *broad, const Sizes &s, Tile tile) {
    constexpr int LINE = 128 / sizeof(T), LINES = ceil_div(LAST ? CHANNELS : TILE_W, LINE);
    constexpr int RUNS = LAST ? PIXELS : PIXELS / TILE_W * CHANNELS;
#pragma unroll
    for (unsigned i = threadIdx.x; i < RUNS * LINES; i += THREADS) {
        const unsigned run = i / LINES, along = i % LINES * LINE;
        const Point p = tile[spot(LAST ? run : run / CHANNELS * TILE_W + along)];
        const int k = blockIdx.y * CHANNELS + (LAST ? along : run % CHANNELS);
        if ((p.d < s.broad.d) & (p.h < s.broad.h) & (p.w < s.broad.w) & (k < BROAD))
            prefetch(broad + element_at<BROAD>(s.broad, tile.n, k, p));
    }
}

KERNEL outer(Operands o, Sizes s) {
    DYNAMIC_SHARED(bytes);
    unsigned *const window = (unsigned *)bytes;
    const T *thin = SWAPPED ? o.other : o.in, *broad = SWAPPED ? o.in : o.other;
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int first = warp / SIDES * TEAM_PIXELS + pixel_of(t, 0);
    int offsets[OWN_WORDS];
#pragma unroll
    for (int j = 0; j < OWN_WORDS; ++j) offsets[j] = start_of(first) + Term((warp % SIDES * OWN_WORDS + j) * 8 + g, 0).offset;

    float sums[OWN_CHANNELS / 2][COLUMNS][4] = {};
    Window next;
    next.fetch(thin, s, Tile(s, blockIdx.x));
    Window::clear(window);
#pragma unroll 1
    for (int index = blockIdx.x; index < s.tiles; index += gridDim.x) {
        const Tile tile(s, index);
        Batch<> batches[BATCHES];
#pragma unroll
        for (int b = 0; b < BATCHES; ++b) batches[b].fetch(broad, s, tile, first + 16 * b);
        __syncthreads();
        next.put(window);
        __syncthreads();
        if (index + gridDim.x < s.tiles) {
            next.fetch(thin, s, Tile(s, index + gridDim.x));
            announce(broad, s, Tile(s, index + gridDim.x));
        }
#pragma unroll 1
        for (int done = 0; done < TEAM_PIXELS; done += 16 * BATCHES) {
            const unsigned *moved = window + start_of(done);
#pragma unroll
            for (int b = 0; b < BATCHES; ++b) {
#pragma unroll
                for (int step = 0; step < 2 / PER_WORD; ++step) {
                    unsigned left[OWN_CHANNELS / 2][4];
#pragma unroll
                    for (int i = 0; i < 2 * OWN_CHANNELS; ++i) left[i / 4][i % 4] = batches[b].word(i / 4 * 2 + i % 2, 2 * step + i % 4 / 2);
#pragma unroll
                    for (int j = 0; j < OWN_WORDS; ++j) {
                        unsigned words[2 * PER_WORD];
#pragma unroll
                        for (int i = 0; i < 2 * PER_WORD; ++i) words[i] = moved[offsets[j] + start_of(16 * b + pixel_of(0, 2 * step + i))];
#pragma unroll
                        for (int half = 0; half < HALVES; ++half) {
                            unsigned right[] = {words[0], words[1]};
                            if constexpr (PER_WORD == 2) right[0] = halves(words[0], words[1], half), right[1] = halves(words[2], words[3], half);
#pragma unroll
                            for (int m = 0; m < OWN_CHANNELS / 2; ++m) multiply_add(sums[m][j * HALVES + half], left[m], right);
                        }
                    }
                }
                if (done + 16 * BATCHES < TEAM_PIXELS) batches[b].fetch(broad, s, tile, first + done + 16 * (BATCHES + b));
            }
        }
    }

    // The teams' sums are added in a fixed order, 16 channels at a time.
    constexpr int EACH = COLUMNS * 4 * 32;
    float *const staged = (float *)bytes, *const partial = (float *)o.out + Wide(blockIdx.x) * (BROAD * TAPS * THIN);
#pragma unroll
    for (int m = 0; m < OWN_CHANNELS / 2; ++m) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < COLUMNS * 4; ++i) staged[warp * EACH + i * 32 + threadIdx.x % 32] = sums[m][i / 4][i % 4];
        __syncthreads();
#pragma unroll 1
        for (unsigned i = threadIdx.x; i < SIDES * EACH; i += THREADS) {
            float total = 0;
#pragma unroll
            for (int team = 0; team < TEAMS; ++team) total += staged[team * SIDES * EACH + i];
            const unsigned column = i / 128, part = i / 32 % 4;
            const Term term(column / HALVES * 8 + i % 4 * 2 + part % 2, column % HALVES);
            const int k = channel_of(i % 32 / 4, 2 * m + part / 2);
            if (term.exists && k < BROAD) partial[weight_at(k, term.tap, term.channel)] = total;
        }
    }
}
