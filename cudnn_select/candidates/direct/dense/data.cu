// Forward and backward-data of a dense layer. A block stays on its multiprocessor and takes tiles.
//
// One thread fetches windows of the input, DEPTH channels at a time, and another the weights, one
// column of taps at a time. Weights that all fit are RESIDENT, and are fetched once. Two warpgroups
// take the tiles in turn, so that one's epilogue hides behind the other's products.
//
// Pixels are the rows of a product, and go through registers: wgmma would read them from shared
// memory again for each tap, which at 32 or 64 outputs takes longer than the arithmetic.

#include "epilogue.cuh"

constexpr int TAP_BYTES = COLUMNS * PIXEL_BYTES, WEIGHT_BYTES = TAPS_Y * TAP_BYTES;
constexpr int SLICES = PIXEL_BYTES / 32, STEPS_A_COLUMN = SLICES * LINES;  // one product sums 32 bytes

typedef Ring<WINDOWS, WINDOW_ROOM> Windows;
typedef Ring<WEIGHT_STAGES, WEIGHT_BYTES> Weights;

// TRANSPOSED weights have the target's channels last, as backward-data finds them.
struct Taps {
#if TRANSPOSED
    static constexpr int TAP = DEPTH * SLAB_ROW, SLICE = 16 * SLAB_ROW;
    Matrix<SLAB_ROW, 8 * SLAB_ROW, TAPS_Y * TAP> matrix;
#else
    static constexpr int TAP = TAP_BYTES, SLICE = 32;
    Matrix<PIXEL_BYTES, 8 * PIXEL_BYTES> matrix;
#endif

    INLINE explicit Taps(unsigned at) : matrix(at) {}
    INLINE auto of(int tap, int slice) const { return matrix.from((FLIP ? TAPS_Y - 1 - tap : tap) * TAP + slice * SLICE); }
};

INLINE void fetch_windows(const Layer &s, Windows ring) {
    for (int number = blockIdx.x; number < s.tiles; number += gridDim.x) {
        const Corner corner = Tile(s, number).corner;
        for (int band = 0; band < s.tiling.all_bands(); ++band) {
            const Corner window = s.tiling.window(corner, band);
            for (int chunk = 0; chunk < s.chunks; ++chunk, ring.advance()) {
                ring.claim(WINDOW_BYTES);
                load_window(s.source, ring.stage(), ring.full(), window, chunk * DEPTH);
            }
        }
    }
}

INLINE void fetch_weights(const Layer &s, Weights ring) {
    const int bands = s.tiling.all_bands();
    for (int number = blockIdx.x; number < (RESIDENT ? gridDim.x : s.tiles); number += gridDim.x) {
        const int first = Tile(s, number).first;
        for (int band = 0; band < bands; ++band) {
            int z = FLIP ? bands - 1 - band : band;
            const int y = s.tiling.bands.pop(z) * TAPS_Y;
            for (int i = 0; i < s.chunks * TAPS_X; ++i, ring.advance()) {
                const int channel = i / TAPS_X * DEPTH, x = FLIP ? TAPS_X - 1 - i % TAPS_X : i % TAPS_X;
                ring.claim(WEIGHT_BYTES);
                if (!TRANSPOSED) s.weights.load(ring.stage(), ring.full(), channel, first, y, x, z);
                for (int slab = 0; TRANSPOSED && slab < COLUMNS / SLAB; ++slab) {
                    const unsigned to = ring.stage() + slab * TAPS_Y * Taps::TAP;
                    s.weights.load(to, ring.full(), first + slab * SLAB, channel, y, x, z);
                }
            }
        }
    }
}

// A warp's 16 places by 32 bytes of channels. A PLANAR window has a plane for each channel.
struct Pixels {
    static constexpr int BYTES = PLANAR ? sizeof(T) : PIXEL_BYTES, PLANE = PIECE_PIXELS * sizeof(T);
    unsigned own;

    INLINE Pixels(int warp, int lane) {
        if (PLANAR) own = in_window(16 * warp + lane / 4) * BYTES + lane % 4 * PLANE;
        else own = in_window(16 * warp + lane % 16) * BYTES + lane / 16 * 16;
    }

    INLINE void load(unsigned (&to)[4], unsigned window, int pixel, int slice) const {
        const unsigned at = window + own + pixel * BYTES;
#if PLANAR
#pragma unroll
        for (int i = 0; i < 4; ++i)
            to[i] = load_word(at + i % 2 * (in_window(8) - SKEW) * BYTES + (8 * slice + i / 2 * 4) * PLANE);
#else
        load_matrices(to, swizzled<PIXEL_BYTES>(at + slice * 32));
#endif
    }
};

// `hand_over` is called once this tile has waited for its last stage.
template <typename HandOver>
INLINE void multiply(Sums (&sums)[ROWS], Windows &windows, Weights &weights, Pixels pixels, int rounds,
                     bool is_first, HandOver hand_over) {
    typedef Pipeline<TAPS_X * STEPS_A_COLUMN, STEPS_A_COLUMN> Steps;
    const bool leads = threadIdx.x % 32 == 0;
    Steps steps;
    Barrier spent = {};  // of the weights that products may still be reading
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
        windows.await();
        const unsigned window = windows.stage();
        Taps taps(weights.stage());
        steps.run(
            [&](auto step, auto &fragment) {
                constexpr int X = step.value / STEPS_A_COLUMN, LINE = nth_line(step.value % LINES);
                pixels.load(fragment, window, LINE * LINE_PITCH + X * DILATION_X, step.value / LINES % SLICES);
            },
            [&](auto step) {
                if (step.value % STEPS_A_COLUMN) return;
                if (!RESIDENT || is_first) weights.await();
                taps = Taps(weights.stage());
                if (step.value / STEPS_A_COLUMN == TAPS_X - 1 && round == rounds - 1) hand_over();
            },
            [&](auto step, auto &fragment) {
                constexpr int SLICE = step.value / LINES % SLICES;
                for_readers<step.value % LINES>([&](int row, int tap) { sums[row].add(fragment, taps.of(tap, SLICE)); });
            },
            [&](auto step) {
                constexpr int DONE = step.value % STEPS_A_COLUMN + 1;
                if (!RESIDENT && DONE == Steps::PENDING) spent.arrive(leads && (round || step.value >= STEPS_A_COLUMN));
                if (DONE == STEPS_A_COLUMN) spent = weights.empty(), weights.advance();
            });
        windows.empty().arrive(leads);
        windows.advance();
    }
    wait_for_products<0>();
    if (!RESIDENT) spent.arrive(leads);
#pragma unroll
    for (Sums &row : sums) row.pin();
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void dense(Operands o, const __grid_constant__ Layer s) {
    extern __shared__ __align__(1024) unsigned char shared[];
    constexpr int STAGING_AT = WINDOWS * WINDOW_ROOM, WEIGHTS_AT = STAGING_AT + 2 * STAGED * TILE_BYTES;
    constexpr int TABLES_AT = WEIGHTS_AT + WEIGHT_STAGES * WEIGHT_BYTES, BARRIERS_AT = TABLES_AT + 2 * sizeof(Tables);
    static_assert(BARRIERS_AT + 16 + Windows::BARRIER_BYTES + Weights::BARRIER_BYTES <= SHARED_BYTES);
    const unsigned base = __cvta_generic_to_shared(shared), barriers = base + BARRIERS_AT;
    Windows windows = {base, barriers + 16};
    Weights weights = {base + WEIGHTS_AT, windows.barriers + Windows::BARRIER_BYTES};
    windows.init(4), weights.init(4);
    if (threadIdx.x < 2) Barrier{barriers + 8 * threadIdx.x}.init(1);
    publish();
    __syncthreads();

    const int group = this_warp() / 4, warp = this_warp() % 4, lane = threadIdx.x % 32;
    if (group == 2) {
        give_up_registers<40>();
        if (warp == 0 && lane == 0) fetch_windows(s, windows);
        if (warp == 1 && lane == 0) fetch_weights(s, weights);
    } else {
        take_registers<232>();
        const Pixels pixels(warp, lane);
        Epilogue epilogue = {s, Blend(o), ((Tables *)(shared + TABLES_AT))[group], {barriers + 8 * group}, group, warp, lane};
        const int rounds = s.tiling.all_bands() * s.chunks;
        for (int turn = group, number = blockIdx.x + turn * gridDim.x; number < s.tiles; turn += 2, number += 2 * gridDim.x) {
            const Tile tile(s, number);
            epilogue.staging = base + STAGING_AT + (STAGED == 2 ? turn % 4 : group) * TILE_BYTES;
            epilogue.prepare(tile, turn < 2 || !RESIDENT);
            Sums sums[ROWS];
#pragma unroll
            for (Sums &row : sums) row.clear();
            // Without its turn, it could take a stage's earlier lap for its own.
            if (turn) {
                windows.skip(rounds);
                if (!RESIDENT) weights.skip(rounds * TAPS_X);
                meet(TURN + group, 2 * WARPGROUP);
            }
            multiply(sums, windows, weights, pixels, rounds, turn < 2, [&] {
                if (number + gridDim.x < s.tiles) pass(TURN + 1 - group, 2 * WARPGROUP);
            });
            epilogue.finish(sums, tile, turn / 2 % 2);
        }
        if (STAGED && threadIdx.x % WARPGROUP == 0) wait_until_stores_have_read<0>();
    }
}
