// The filter gradient of a dense layer. A block has one band of taps, DEPTH * SLABS channels of x and
// COLUMNS of dy. It sums over every `parts`th tile, and writes float32 sums that a later kernel adds.
//
// A product's rows are channels of x. Each warp has 16 of them at one column of taps, or UNITS such
// sets. As in data.cu, a line of the window is loaded once for all the rows of dy that meet it.
//
// In TF32 both tensors are PLANAR, since wgmma then takes dy only with its pixels side by side.

#include "window.cuh"

struct Layer {
    TensorMap x, dy;
    Wide count;  // of weights
    Tiling tiling;
    Divisor row_tiles, column_tiles, bands;
    int tiles, parts;
    int c, k, mirrored;
};

constexpr int GROUPS = THREADS / WARPGROUP - 1, SIXTEENS = SLABS * DEPTH / 16;
constexpr int TILE_AT = SLABS * WINDOW_ROOM, STAGE_ROOM = TILE_AT + (TILE_BYTES + 1023) / 1024 * 1024;

typedef Ring<STAGES, STAGE_ROOM> Stages;

struct Share {
    int c, k, band, part;

    INLINE explicit Share(const Layer &s) : part(blockIdx.x) {
        c = s.row_tiles.pop(part) * SLABS * DEPTH;
        k = s.column_tiles.pop(part) * COLUMNS;
        band = s.bands.pop(part);
    }
};

// A warp that is left over repeats the last unit, and writes nothing.
struct Unit {
    int tap, channel;
    bool exists;

    INLINE Unit(int warp, int i) {
        const int number = warp + i * 4 * GROUPS, held = min(number, TAPS_X * SIXTEENS - 1);
        tap = held / SIXTEENS, channel = held % SIXTEENS * 16, exists = number == held;
    }
};

// A warp's 16 channels of x by the pixels of one product, and those pixels of dy.
#if PLANAR
constexpr int SLICES = 2, PLANE = PIECE_PIXELS * sizeof(T), ROW_BYTES = COLUMNS * 64;

INLINE unsigned lane_offset(int lane, int pixel, int channel) {
    return (channel + lane / 4) * PLANE + (pixel + in_window(lane % 4)) * sizeof(T);
}

INLINE void load_fragment(unsigned (&to)[4], unsigned at, int pixel, int slice) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
        to[i] = load_word(at + i % 2 * 8 * PLANE + (pixel + (8 * slice + i / 2 * 4) * PIXEL_STEP) * sizeof(T));
}

INLINE void load_dy(const TensorMap &map, unsigned to, Barrier barrier, Corner at, int first) {
#pragma unroll
    for (int i = 0; i < TILE_X / 16; ++i) map.load(to + i * ROW_BYTES, barrier, at.x + 16 * i, first, at.y, at.z, at.n);
}

typedef Matrix<64, 8 * 64> Dy;
#else
constexpr int SLICES = 1, ROW_BYTES = WIDTH * SLAB_ROW;

INLINE unsigned lane_offset(int lane, int pixel, int channel) {
    return (pixel + in_window(lane % 8 + lane / 16 * 8)) * PIXEL_BYTES + (channel + lane / 8 % 2 * 8) * sizeof(T);
}

INLINE void load_fragment(unsigned (&to)[4], unsigned at, int pixel, int) {
    load_matrices<true>(to, swizzled<PIXEL_BYTES>(at + pixel * PIXEL_BYTES));
}

INLINE void load_dy(const TensorMap &map, unsigned to, Barrier barrier, Corner at, int first) {
    load_tile(map, to, barrier, at, first);
}

typedef Matrix<SLAB_ROW, (WIDTH == 8 ? ROWS * 8 : 8) * SLAB_ROW, SLAB_BYTES> Dy;
#endif

INLINE void fetch(const Layer &s, Share share, Stages ring) {
    for (int tile = share.part; tile < s.tiles; tile += s.parts, ring.advance()) {
        const Corner corner = s.tiling.corner(tile), window = s.tiling.window(corner, share.band);
        ring.claim(SLABS * WINDOW_BYTES + TILE_BYTES);
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab)
            load_window(s.x, ring.stage() + slab * WINDOW_ROOM, ring.full(), window, share.c + slab * DEPTH);
        load_dy(s.dy, ring.stage() + TILE_AT, ring.full(), corner, share.k);
    }
}

INLINE void multiply(Sums (&sums)[UNITS][TAPS_Y], const Layer &s, Share share, Stages ring, int warp, int lane) {
    typedef Pipeline<LINES * SLICES * UNITS> Steps;
    unsigned own[UNITS];
#pragma unroll
    for (int i = 0; i < UNITS; ++i) {
        const Unit unit(warp, i);
        own[i] = unit.channel / DEPTH * WINDOW_ROOM + lane_offset(lane, unit.tap * DILATION_X, unit.channel % DEPTH);
    }
    Steps steps;
    Barrier spent = {};  // of the stage that products may still be reading
#pragma unroll 1
    for (int tile = share.part; tile < s.tiles; tile += s.parts) {
        ring.await();
        const unsigned stage = ring.stage();
        const Dy dy(stage + TILE_AT);
        steps.run(
            [&](auto step, auto &fragment) {
                constexpr int LINE = nth_line(step.value / UNITS / SLICES);
                load_fragment(fragment, stage + own[step.value % UNITS], LINE * LINE_PITCH, step.value / UNITS % SLICES);
            },
            [](auto) {},
            [&](auto step, auto &fragment) {
                constexpr int UNIT = step.value % UNITS, SLICE = step.value / UNITS % SLICES;
                for_readers<step.value / UNITS / SLICES>([&](int row, int tap) {
                    sums[UNIT][tap].add(fragment, dy.from(row * ROW_BYTES + SLICE * 32));
                });
            },
            [&](auto step) {
                if (step.value + 1 == Steps::PENDING) spent.arrive(lane == 0 && tile != share.part);
            });
        spent = ring.empty();
        ring.advance();
    }
    wait_for_products<0>();
}

INLINE void write(Sums &sums, float *to, const Layer &s, int tap, int c, int k) {
    const int taps = s.bands.value * TAPS_Y * TAPS_X, pitch = taps * s.c;
    to += k * pitch + (s.mirrored ? taps - 1 - tap : tap) * s.c + c;
    sums.pin();
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; ++i) {
        const int row = i / 2 % 2 * 8, column = i / 4 * 8 + i % 2;
        if (c + row < s.c && k + column < s.k) to[column * pitch + row] = sums.d[i];
    }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void dense_filter(Operands o, const __grid_constant__ Layer s) {
    extern __shared__ __align__(1024) unsigned char shared[];
    const unsigned base = __cvta_generic_to_shared(shared);
    const Stages ring = {base, base + STAGES * STAGE_ROOM};
    static_assert(STAGES * STAGE_ROOM + Stages::BARRIER_BYTES <= SHARED_BYTES);
    ring.init(4 * GROUPS);
    publish();
    __syncthreads();

    const int warp = this_warp(), lane = threadIdx.x % 32;
    if (warp >= 4 * GROUPS) {
        if (GROUPS > 1) give_up_registers<GROUPS == 2 ? 40 : 32>();
        if (threadIdx.x == GROUPS * WARPGROUP) fetch(s, Share(s), ring);
    } else {
        if (GROUPS > 1) take_registers<GROUPS == 2 ? 232 : 160>();
        const Share share(s);
        Sums sums[UNITS][TAPS_Y];
#pragma unroll
        for (int i = 0; i < UNITS * TAPS_Y; ++i) sums[i / TAPS_Y][i % TAPS_Y].clear();
        multiply(sums, s, share, ring, warp, lane);
#pragma unroll
        for (int i = 0; i < UNITS * TAPS_Y; ++i) {
            const Unit unit(warp, i / TAPS_Y);
            const int tap = (share.band * TAPS_Y + i % TAPS_Y) * TAPS_X + unit.tap;
            const int c = unit.exists ? share.c + unit.channel + lane / 4 : s.c;
            write(sums[i / TAPS_Y][i % TAPS_Y], (float *)o.out + share.part * s.count, s, tap, c, share.k + 2 * (lane % 4));
        }
    }
}
