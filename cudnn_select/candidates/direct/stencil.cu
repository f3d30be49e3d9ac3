// Filters that each read one channel, channels first, with any number of taps on up to three axes.
//
// A block stages a band of rows in shared memory. A thread takes TILE_Y by TILE_X outputs of
// FILTERS filters, so each row that it loads serves all of them. A row of taps is some chunks of
// CHUNK and then REST more. One that is too long for shared memory is staged in SEGMENTED parts.
// Every output adds its products in the order of the pixels.

#include "stencil.cuh"

constexpr int CHUNK = 16, BATCH = 6;

struct alignas(16) Four {
    Value at[4];
};

typedef Value Sums[FILTERS][TILE_Y][TILE_X];

// Adds row `i` of a thread's inputs, times N taps of each row of weights that meets it.
template <int N>
__device__ inline void add_row(Sums &sums, const Value *row, const Value *weights,
                               int i, int rows, const Stencil &s) {
    constexpr int FOURS = (TILE_X + N + 2) / 4;
    Four in[FOURS];
#pragma unroll
    for (int j = 0; j < FOURS; ++j) in[j] = ((const Four *)row)[j];
#pragma unroll
    for (int p = 0; p < TILE_Y; ++p) {
        if (!inside(i - p, rows)) continue;
#pragma unroll
        for (int f = 0; f < FILTERS; ++f) {
            const Four *taps = (const Four *)(weights + (f * s.band + i - p) * s.tap_pitch.value);
            Four w;
#pragma unroll
            for (int t = 0; t < N; ++t) {
                if (t % 4 == 0) w = taps[t / 4];
                if (SPARSE && w.at[t % 4].is_zero()) continue;
#pragma unroll
                for (int q = 0; q < TILE_X; ++q)
                    add_product(sums[f][p][q], w.at[t % 4], in[(q + t) / 4].at[(q + t) % 4]);
            }
        }
    }
}

// Several loads travel at once.
template <typename Read> __device__ inline void stage(Value *patch, int count, Read read) {
    for (int start = threadIdx.x; start < count; start += BATCH * THREADS) {
        Value values[BATCH];
#pragma unroll
        for (int e = 0; e < BATCH; ++e) values[e] = read(min(start + e * THREADS, count - 1));
#pragma unroll
        for (int e = 0; e < BATCH; ++e)
            if (start + e * THREADS < count) patch[start + e * THREADS] = values[e];
    }
}

__device__ inline void next_band(const Stencil &s, int &ty, int &tx) {
    if (SEGMENTED && (tx += s.segment) < s.taps[2]) return;
    tx = 0, ty += s.band;
}

__device__ inline void move_sums(Sums &from, Sums &to) {
#pragma unroll
    for (int i = 0; i < FILTERS * TILE_Y * TILE_X * PARTS; ++i) {
        const int e = i / PARTS, f = e / (TILE_Y * TILE_X), p = e / TILE_X % TILE_Y, q = e % TILE_X;
        to[f][p][q].at[i % PARTS] += from[f][p][q].at[i % PARTS];
        from[f][p][q].at[i % PARTS] = 0;
    }
}

KERNEL stencil(Operands o, Stencil s) {
    DYNAMIC_SHARED(shared);
    Value *const weights = (Value *)shared, *const patch = weights + FILTERS * s.band * s.tap_pitch.value;
    int plane = blockIdx.x;
    const int bank = s.banks.pop(plane), left = s.tiles_x.pop(plane) * WIDTH;
    const int top = s.tiles_y.pop(plane) * HEIGHT, z = s.depth.pop(plane);
    const int first = s.channels.remainder(plane) * s.multiplier + bank * FILTERS;
    const int filters = min(FILTERS, s.multiplier - bank * FILTERS), all_taps = s.taps[0] * s.taps[1] * s.taps[2];
    const int x = threadIdx.x % ACROSS * TILE_X, y = threadIdx.x / ACROSS * TILE_Y;
    const bool works = left + x < s.out[2] && top + y < s.out[1];
    Sums sums = {}, earlier = {};  // a sum of many thousand terms is made in parts, for its precision

    for (int tz = 0; tz < s.taps[0]; ++tz) {
        const int from_z = within(z + tz - s.lead[0], s.size[0]);
        if (BORDER == ZEROS && from_z < 0) continue;
        const int slab = (plane * s.size[0] + from_z) * s.size[1];
        for (int ty = 0, tx = 0; ty < s.taps[1]; next_band(s, ty, tx)) {
            const int rows = min(s.band, s.taps[1] - ty);
            const int lines = min(HEIGHT, s.out[1] - top) + rows - 1, count = lines * s.pitch.value;
            __syncthreads();
            const int x0 = left + tx - s.lead[2], y0 = top + ty - s.lead[1];
            if ((x0 | y0 | from_z) >= 0 && x0 + s.pitch.value <= s.size[2] && y0 + lines <= s.size[1]) {
                const int corner = (slab + y0) * s.size[2] + x0, skipped = s.size[2] - s.pitch.value;
                stage(patch, count, [&](int i) { return read_value<IMAGE>(o.in, corner + i + s.pitch.quotient(i) * skipped); });
            } else {
                stage(patch, count, [&](int row) {
                    const int from_x = within(x0 + s.pitch.pop(row), s.size[2]), from_y = within(y0 + row, s.size[1]);
                    return pixel(o, (slab + from_y) * s.size[2], from_x, from_y | from_z);
                });
            }
            for (int f = 0; f < FILTERS; ++f)
                for (int i = threadIdx.x; i < rows * s.tap_pitch.value; i += THREADS) {
                    int row = i;
                    const int t = tx + s.tap_pitch.pop(row), tap = (tz * s.taps[1] + ty + row) * s.taps[2] + t;
                    const bool held = t < s.taps[2] && f < filters;
                    weights[f * s.band * s.tap_pitch.value + i] = held ? weight(o, s, first + f, tap, all_taps) : Value{};
                }
            __syncthreads();
            if (!works) continue;
            // Rows that only outputs beyond the image would read were not staged.
            const int reach = min(TILE_Y, s.out[1] - top - y) + rows - 1;
            const bool ends_row = !SEGMENTED || tx + s.segment >= s.taps[2];
            const int chunked = ends_row ? s.chunks * CHUNK - tx : s.segment;
            for (int i = 0; i < reach; ++i) {
                const Value *row = patch + (y + i) * s.pitch.value + x;
                int t = 0;
                if (CHUNKED)
                    for (; t < chunked; t += CHUNK) add_row<CHUNK>(sums, row + t, weights + t, i, rows, s);
                if (ends_row) add_row<REST>(sums, row + t, weights + t, i, rows, s);
            }
            if (SEGMENTED && !EXACT) move_sums(sums, earlier);
        }
    }
    if (SEGMENTED && !EXACT) move_sums(earlier, sums);

    const Blend blend(o);
#pragma unroll
    for (int f = 0; f < FILTERS; ++f) {
        if (f >= filters) break;
        const int slab = ((plane * s.multiplier + bank * FILTERS + f) * s.out[0] + z) * s.out[1];
#pragma unroll
        for (int p = 0; p < TILE_Y; ++p)
#pragma unroll
            for (int q = 0; q < TILE_X; q += VECTOR) {
                if (top + y + p >= s.out[1] || left + x + q >= s.out[2]) continue;
                write<VECTOR>(o, blend, (slab + top + y + p) * s.out[2] + left + x + q, sums[f][p] + q, first + f);
            }
    }
}
