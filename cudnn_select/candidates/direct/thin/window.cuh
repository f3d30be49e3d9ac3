// The part of the thin tensor that a tile of broad pixels reaches, held in shared memory.
//
// It is channels last there, with PADDED channels, so that what one row of the kernel reaches from
// any pixel is a run of whole words. All rows' runs, end to end, are that pixel's WORDS.

#include "thin.cuh"

constexpr int PIXELS = TILE_D * TILE_H * TILE_W;  // each side is a power of two
constexpr int IN_D = (TILE_D - 1) * STRIDE_D + (TAPS_D - 1) * DILATION_D + 1;
constexpr int IN_H = (TILE_H - 1) * STRIDE_H + (TAPS_H - 1) * DILATION_H + 1;
constexpr int IN_W = (TILE_W - 1) * STRIDE_W + (TAPS_W - 1) * DILATION_W + 1;
constexpr int RUN_WORDS = ceil_div(TAPS_W * PADDED, PER_WORD), WORDS = TAPS_D * TAPS_H * RUN_WORDS;
constexpr int WINDOW_WORDS = IN_D * IN_H * PITCH;

__device__ constexpr Point spot(int pixel) {
    return {int(unsigned(pixel) / (TILE_H * TILE_W)), int(unsigned(pixel) / TILE_W % TILE_H), int(unsigned(pixel) % TILE_W)};
}

// Where a pixel's words start. Numbers with no bit in common may be placed apart, and added.
__device__ constexpr int start_of(int pixel) {
    const Point p = spot(pixel);
    return (p.d * STRIDE_D * IN_H + p.h * STRIDE_H) * PITCH + p.w * (STRIDE_W * PADDED / PER_WORD);
}

// One element of a pixel's words. One that does not exist only fills up a word or a product.
struct Term {
    bool exists;
    int tap, channel, offset;

    __device__ Term(unsigned word, int half) {
        const unsigned row = word / RUN_WORDS, e = word % RUN_WORDS * PER_WORD + half, s = e / PADDED;
        tap = row * TAPS_W + s, channel = e % PADDED;
        exists = word < WORDS && s < TAPS_W && channel < THIN;
        const int down = row / TAPS_H * DILATION_D * IN_H + row % TAPS_H * DILATION_H;
        offset = word < WORDS ? down * PITCH + (s * DILATION_W * PADDED + channel) / PER_WORD : 0;
    }
};

struct Tile {
    int n;
    Point first;

    __device__ Tile(const Sizes &s, int index) {
        first.w = s.across.pop(index) * TILE_W, first.h = s.down.pop(index) * TILE_H;
        first.d = s.deep.pop(index) * TILE_D, n = index;
    }

    __device__ Point operator[](Point p) const { return {first.d + p.d, first.h + p.h, first.w + p.w}; }
};

// The window on its way. It waits in registers while the tile before it is worked on.
struct Window {
    static constexpr int ROWS = IN_D * IN_H * (LAST ? 1 : THIN), UNIT = LAST ? THIN : 1, LENGTH = IN_W * UNIT;
    static constexpr int TEAMS = THREADS / ROW_THREADS;
    static constexpr int DOWN = ceil_div(ROWS, TEAMS), ACROSS = ceil_div(LENGTH, ROW_THREADS);
    unsigned held[DOWN][ACROSS];

    __device__ static unsigned row(int i) { return i * TEAMS + unsigned(threadIdx.x) / ROW_THREADS; }
    __device__ static unsigned column(int j) { return j * ROW_THREADS + unsigned(threadIdx.x) % ROW_THREADS; }

    __device__ void fetch(const T *thin, const Sizes &s, Tile tile) {
        const int w = tile.first.w * STRIDE_W - s.pad.w;
#pragma unroll
        for (int i = 0; i < DOWN; ++i) {
            const int d = tile.first.d * STRIDE_D - s.pad.d + row(i) / IN_H % IN_D;
            const int h = tile.first.h * STRIDE_H - s.pad.h + row(i) % IN_H;
            const bool there = (row(i) < ROWS) & inside(d, s.thin.d) & inside(h, s.thin.h);
            const T *from = thin + (element_at<THIN>(s.thin, tile.n, LAST ? 0 : row(i) / (IN_D * IN_H), {d, h, w}) + int(column(0)));
#pragma unroll
            for (int j = 0; j < ACROSS; ++j)
                held[i][j] = bits_if(there & (column(j) < LENGTH) & inside(w * UNIT + column(j), s.thin.w * UNIT), from + j * ROW_THREADS);
        }
    }

    __device__ void put(unsigned *window) const {
#pragma unroll
        for (int i = 0; i < DOWN; ++i)
#pragma unroll
            for (int j = 0; j < ACROSS; ++j) {
                const int channel = LAST ? column(j) % THIN : row(i) / (IN_D * IN_H);
                const int at = row(i) % (IN_D * IN_H) * PITCH * PER_WORD + column(j) / UNIT * PADDED + channel;
                if (row(i) >= ROWS || column(j) >= LENGTH) continue;
                if (PER_WORD == 1) window[at] = rounded(held[i][j]);
                else ((unsigned short *)window)[at] = held[i][j];
            }
    }

    // What `put` never writes must hold no NaN.
    __device__ static void clear(unsigned *window) {
        for (int i = threadIdx.x; i < WINDOW_WORDS; i += THREADS) window[i] = 0;
    }
};
