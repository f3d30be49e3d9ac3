// A tile of TILE_X by TILE_Y outputs, and the window of input that it reads. window.py has the numbers.
//
// One product takes a pixel from each of several places, WIDTH to a strip. Each place stands for
// ROWS outputs, one below the other, or for a tile of one row, a product's length apart. Row j and
// tap t read the window's line j * ROW_STEP + t * TAP_STEP, so a line is loaded once for all of them.

#include "hopper.cuh"

__device__ constexpr int row_reading(int line, int tap) {
    const int rest = line - tap * TAP_STEP;
    return rest >= 0 && rest % ROW_STEP == 0 && rest / ROW_STEP < ROWS ? rest / ROW_STEP : -1;
}

// Of the LINES that are read.
__device__ constexpr int nth_line(int n) {
    for (int line = 0;; ++line) {
        bool is_read = false;
        for (int tap = 0; tap < TAPS_Y; ++tap) is_read |= row_reading(line, tap) >= 0;
        if (is_read && n-- == 0) return line;
    }
}

// Calls body(row, tap) for each pair that reads the Nth line.
template <int N, typename Body> INLINE void for_readers(Body body) {
    unrolled<TAPS_Y>([&](auto i) {
        constexpr int TAP = TAPS_Y - 1 - i.value, ROW = row_reading(nth_line(N), TAP);
        if constexpr (ROW >= 0) body(ROW, TAP);
    });
}

// Both count pixels.
INLINE int in_window(int place) { return place / WIDTH * ROWS * ROW_STEP * LINE_PITCH + place % WIDTH * PIXEL_STEP + SKEW; }
INLINE int in_tile(int place, int row) { return (place / WIDTH * ROWS + row) * WIDTH + place % WIDTH; }

struct Corner {
    int x, y, z, n;
};

struct Axis {
    Divisor tiles;
    int stride, dilation, lead;
};

struct Tiling {
    Axis x, y, z;
    Divisor bands;  // of TAPS_Y rows of taps, in one plane of the kernel
    int planes;

    INLINE Corner corner(int tile) const {
        const int across = x.tiles.pop(tile), down = y.tiles.pop(tile), deep = z.tiles.pop(tile);
        return {across * TILE_X, down * TILE_Y, deep, tile};
    }

    // Of the window that a tile reads with one band of taps.
    INLINE Corner window(Corner tile, int band) const {
        const int tap_y = bands.pop(band) * TAPS_Y;
        return {tile.x * x.stride - x.lead - SKEW, tile.y * y.stride - y.lead + tap_y * y.dilation,
                tile.z * z.stride - z.lead + band * z.dilation, tile.n};
    }

    INLINE int all_bands() const { return planes * bands.value; }
};

// DEPTH channels of a window, in PIECES boxes along x.
constexpr int PIXEL_BYTES = DEPTH * sizeof(T), WINDOW_BYTES = PIECES * PIECE_PIXELS * PIXEL_BYTES;
constexpr int WINDOW_ROOM = (WINDOW_BYTES + 1023) / 1024 * 1024;

INLINE void load_window(const TensorMap &map, unsigned to, Barrier barrier, Corner at, int channel) {
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece, to += PIECE_PIXELS * PIXEL_BYTES, at.x += PIECE_STEP) {
        if (PLANAR) map.load(to, barrier, at.x, at.y, at.z, channel, at.n);
        else map.load(to, barrier, channel, at.x, at.y, at.z, at.n);
    }
}

// A tile's COLUMNS channels lie in slabs of SLAB, each of which is TILE_PIECES boxes.
constexpr int SLAB_ROW = SLAB * sizeof(T), SLAB_BYTES = TILE_X * TILE_Y * SLAB_ROW;
constexpr int TILE_BYTES = COLUMNS / SLAB * SLAB_BYTES;

// Calls move(offset, channel, x) for each of them.
template <typename Move> INLINE void for_boxes(Move move) {
#pragma unroll
    for (int box = 0; box < COLUMNS / SLAB * TILE_PIECES; ++box)
        move(box * (SLAB_BYTES / TILE_PIECES), box / TILE_PIECES * SLAB, box % TILE_PIECES * (TILE_X / TILE_PIECES));
}

INLINE void load_tile(const TensorMap &map, unsigned to, Barrier barrier, Corner at, int first) {
    for_boxes([&](int offset, int channel, int x) {
        map.load(to + offset, barrier, first + channel, at.x + x, at.y, at.z, at.n);
    });
}
