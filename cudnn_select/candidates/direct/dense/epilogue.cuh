// How a warpgroup of data.cu writes a tile. It is rounded into one of STAGED places in shared
// memory, and the copy engine takes it from there. With no such place it goes straight from registers.

#include "window.cuh"

#ifndef GAIN
#define GAIN 0
#endif
#ifndef GATE
#define GATE 0
#endif
#ifndef SHORTCUT
#define SHORTCUT 0
#endif
#define HAS_ADDEND (RESIDUAL || SHORTCUT || GATE)

struct Layer {
    TensorMap source, weights;
#if STAGED
    TensorMap target;
#if HAS_ADDEND
    TensorMap addend;  // whichever it has
#endif
#endif
    Wide strides[5];  // of the target
    Tiling tiling;
    Divisor column_tiles;
    int tiles, chunks;
    int channels, height, width;  // of the target
    int other_parts;              // of a sample's statistics, which other phases write
};

enum Meeting { TURN = 1, OWN = 3 };  // each has a name for either warpgroup

struct Tile {
    int place, first;  // among the tiles of pixels, and among the channels
    Corner corner;

    INLINE Tile(const Layer &s, int number) : place(number) {
        first = s.column_tiles.pop(place) * COLUMNS;
        corner = s.tiling.corner(place);
    }
};

struct alignas(16) Tables {
    float factors[COLUMNS], shifts[COLUMNS];
#if STATISTICS
    float4 moments[WARPGROUP];
#endif
};

struct Epilogue {
    const Layer &s;
    Blend blend;
    Tables &tables;
    Barrier arrival;  // of the addend
    int group, warp, lane;
    unsigned staging;

    INLINE int thread() const { return threadIdx.x % WARPGROUP; }
    INLINE void sync() const { meet(OWN + group, WARPGROUP); }

    // Starts the reads, which then hide behind the products.
    INLINE void prepare(Tile tile, bool has_new_channels) const {
        for (int i = thread(); has_new_channels && i < COLUMNS; i += WARPGROUP) {
            const int channel = min(tile.first + i, s.channels - 1);
            tables.shifts[i] = blend.shift(channel);
#if GAIN
            tables.factors[i] = blend.o.gain[channel];
#endif
        }
#if STAGED && HAS_ADDEND
        if (thread() == 0) {
            wait_until_stores_have_read<STAGED - 1>();
            arrival.expect(TILE_BYTES);
            load_tile(s.addend, staging, arrival, tile.corner, tile.first);
        }
#endif
    }

#if STAGED
    INLINE unsigned staged_at(int pixel, int column) const {
        return swizzled<SLAB_ROW>(staging + column / SLAB * SLAB_BYTES + pixel * SLAB_ROW + column % SLAB * sizeof(T));
    }

    template <bool ACTIVATE> INLINE float finished(float sum, float factor, float shift, float addend) const {
        float value = factor * sum + (RESIDUAL ? shift + addend : shift);
        if (ACTIVATE) value = activation(value, blend.slope);
        if (ACTIVATE && SHORTCUT) value += addend;
#if GATE
        if (ACTIVATE) value = gated(value, addend, blend.o.leak);
#endif
        return value;
    }

    // A branch on `activate` within would keep the elements' latencies from overlapping.
    template <bool ACTIVATE> INLINE void stage(const Sums (&sums)[ROWS]) const {
#pragma unroll
        for (int column = 0; column < COLUMNS; column += 16) {
            float factors[4], shifts[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int own = column + i / 2 * 8 + lane % 4 * 2 + i % 2;
                factors[i] = GAIN ? blend.alpha * tables.factors[own] : blend.alpha, shifts[i] = tables.shifts[own];
            }
            const auto at = [&](int row) { return staged_at(in_tile(16 * warp + lane % 16, row), column + lane / 16 * 8); };
            Pack<8> packs[ROWS] = {};
#pragma unroll
            for (int row = 0; row < ROWS; ++row)
                if (HAS_ADDEND) load_matrices(packs[row].words, at(row));
#pragma unroll
            for (int row = 0; row < ROWS; ++row) {
                const auto value = [&](int e) {
                    const int own = e / 4 * 2 + e % 2;
                    return finished<ACTIVATE>(sums[row].d[column / 2 + e], factors[own], shifts[own], packs[row][e]);
                };
#pragma unroll
                for (int i = 0; i < 4; ++i) packs[row].words[i] = narrow_pair(value(2 * i), value(2 * i + 1));
                store_matrices(at(row), packs[row].words);
            }
        }
    }

#if STATISTICS
    // A thread takes two channels of every DOWNth pixel. It sums deviations from the tile's first
    // pixel, so that an offset costs no precision.
    INLINE void measure(Tile tile) const {
        constexpr int ACROSS = COLUMNS / 2, DOWN = WARPGROUP / ACROSS, PIXELS = TILE_X * TILE_Y;
        const int column = thread() % ACROSS * 2, start = thread() / ACROSS;
        const int across = min(TILE_X, s.width - tile.corner.x), down = min(TILE_Y, s.height - tile.corner.y);
        const Pack<2> centre = {{load_word(staged_at(0, column))}};
        float4 own = {};
        const auto add = [&](int pixel) {
            const Pack<2> pair = {{load_word(staged_at(pixel, column))}};
            const float one = pair[0] - centre[0], other = pair[1] - centre[1];
            own.x += one, own.y += one * one, own.z += other, own.w += other * other;
        };
        if (WARPGROUP % ACROSS == 0 && across * down == PIXELS) {
#pragma unroll 16
            for (int i = 0; i < PIXELS / DOWN; ++i) add(start + i * DOWN);
        } else if (start < DOWN) {
#pragma unroll 8
            for (int pixel = start; pixel < down * TILE_X; pixel += DOWN) add(pixel % TILE_X < across ? pixel : 0);
        }
        tables.moments[thread()] = own;
        sync();
        if (start || tile.first + column >= s.channels) return;
#pragma unroll
        for (int i = 1; i < DOWN; ++i) {
            const float4 more = tables.moments[thread() + i * ACROSS];
            own.x += more.x, own.y += more.y, own.z += more.z, own.w += more.w;
        }
        const float count = across * down, one = own.x / count, other = own.z / count;
        float4 *to = (float4 *)blend.o.sums + (tile.place + Wide(tile.corner.n) * s.other_parts) * s.channels + tile.first + column;
        to[0] = {centre[0] + one, own.y - one * own.x, count, 0};
        to[1] = {centre[1] + other, own.w - other * own.z, count, 0};
    }
#endif

    INLINE void finish(const Sums (&sums)[ROWS], Tile tile, unsigned parity) const {
        if (thread() == 0) wait_until_stores_have_read<STAGED - 1>();
        sync();
        if (HAS_ADDEND) arrival.wait(parity);
        if ((ACTIVATION || SHORTCUT || GATE) && blend.o.activate) stage<true>(sums);
        else stage<false>(sums);
        publish();
        sync();
        if (thread() == 0) {
            const Corner at = tile.corner;
            for_boxes([&](int offset, int channel, int x) {
                s.target.store(staging + offset, tile.first + channel, at.x + x, at.y, at.z, at.n);
            });
            end_stores();
        }
#if STATISTICS
        measure(tile);
#endif
    }
#else
    template <int RUN> INLINE void write(const float *sums, int column, T *to, bool wanted) const {
        Real values[RUN], shifts[RUN];
#pragma unroll
        for (int e = 0; e < RUN; ++e)
            values[e] = GAIN ? sums[e] * tables.factors[column + e] : sums[e], shifts[e] = tables.shifts[column + e];
        blend.mix(values, shifts, to, wanted);
#if SHORTCUT
        const Pack<RUN> shortcut = load_if<RUN>(wanted && blend.o.activate, blend.o.shortcut + (to - blend.o.out));
#pragma unroll
        for (int e = 0; e < RUN; ++e) values[e] += shortcut[e];
#endif
#if GATE
        const Pack<RUN> gate = load_if<RUN>(wanted, blend.o.gate + (to - blend.o.out));
#pragma unroll
        for (int e = 0; e < RUN; ++e) values[e] = blend.o.activate ? gated(values[e], gate[e], blend.o.leak) : values[e];
#endif
        store_if(wanted, to, narrow(values));
    }

    // In either order, neighbouring threads' float32 sums fill a sector of memory as they are.
    INLINE void finish(const Sums (&sums)[ROWS], Tile tile, unsigned) const {
        constexpr int RUN = PLANAR ? 1 : 2;
        const Corner at = tile.corner;
        const int own = 2 * (lane % 4);
        const Wide step = PLANAR ? s.strides[1] : 1;
        T *const plane = blend.o.out + at.n * s.strides[0] + (tile.first + own) * step + at.z * s.strides[2];
        sync();
#pragma unroll
        for (int i = 0; i < 2 * ROWS; ++i) {
            const int pixel = in_tile(16 * warp + lane / 4 + i % 2 * 8, i / 2);
            const int x = at.x + pixel % TILE_X, y = at.y + pixel / TILE_X;
            const int room = x < s.width && y < s.height ? s.channels - tile.first - own : 0;
            T *const start = plane + y * s.strides[3] + x * s.strides[4];
#pragma unroll
            for (int e = 0; e < COLUMNS / 4; e += RUN) {
                const int column = e / 2 * 8 + e % 2;
                write<RUN>(sums[i / 2].d + e / 2 * 4 + i % 2 * 2 + e % 2, own + column, start + column * step, column < room);
            }
        }
        sync();
    }
#endif
};
