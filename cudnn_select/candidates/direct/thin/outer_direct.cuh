// For outer.cu: the broad tensor goes straight from memory to registers.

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

__device__ inline void accumulate(Sums &sums, const T *thin, const T *broad, const Sizes &s, unsigned char *bytes, int first, const Offsets &offsets) {
    unsigned *const window = (unsigned *)bytes;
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
                    add_products(sums, left, moved + start_of(16 * b + pixel_of(0, 2 * step)), offsets);
                }
                if (done + 16 * BATCHES < TEAM_PIXELS) batches[b].fetch(broad, s, tile, first + done + 16 * (BATCHES + b));
            }
        }
    }
}
