// Filters that each read one channel, channels first, with any number of taps on up to three axes.
//
// A block stages a band of rows in shared memory. A thread takes TILE_Y by TILE_X outputs of
// FILTERS filters, so each row that it loads serves all of them. A row of taps is some chunks of
// CHUNK and then REST more. Every output adds its products in the order of the pixels.

#include "edges.cuh"

constexpr int CHUNK = 16, BATCH = 6;
constexpr int WIDTH = ACROSS * TILE_X, HEIGHT = THREADS / ACROSS * TILE_Y;

struct Stencil {
    int size[3], out[3], taps[3], lead[3];
    Divisor tiles_x, tiles_y, depth, banks, channels;
    Divisor pitch, tap_pitch;  // of a row in shared memory
    int multiplier, band, chunks, flip, conjugate;
};

struct alignas(16) Four {
    Value at[4];
};

// Adds row `i` of a thread's inputs, times N taps of each row of weights that meets it.
template <int N>
__device__ inline void add_row(Value (&sums)[FILTERS][TILE_Y][TILE_X], const Value *row, const Value *weights,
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

__device__ inline Value weight(const Operands &o, const Stencil &s, int filter, int tap, int all_taps) {
    Value w = read_value<WEIGHTS>(o.other, filter * all_taps + (s.flip ? all_taps - 1 - tap : tap));
    if (s.conjugate) w.conjugate();
    return SPARSE && fabs(w.at[0]) <= NEGLIGIBLE && fabs(w.at[COMPLEX]) <= NEGLIGIBLE ? Value{} : w;
}

// The fill, if `x` or `others` is negative.
__device__ inline Value pixel(const Operands &o, int row, int x, int others) {
    const bool held = (x | others) >= 0;
    const Value value = read_value<IMAGE>(o.in, held ? row + x : 0);
    return held ? value : Value{{fill_of(o)}};
}

template <int N>
__device__ inline void write(const Operands &o, const Blend &blend, int at, const Value *sums, int channel) {
    if (RESULT) return write_whole(o.out, at, sums[0].at[0]);
    Real values[N * PARTS], shifts[N * PARTS];
#pragma unroll
    for (int e = 0; e < N * PARTS; ++e)
        values[e] = sums[e / PARTS].at[e % PARTS], shifts[e] = blend.shift(channel * PARTS + e % PARTS);
    T *const to = o.out + Wide(at) * PARTS;
    if (blend.needed()) blend.mix(values, shifts, to);
    store(to, narrow(values));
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
    Value sums[FILTERS][TILE_Y][TILE_X] = {};

    for (int tz = 0; tz < s.taps[0]; ++tz) {
        const int from_z = within(z + tz - s.lead[0], s.size[0]);
        if (BORDER == ZEROS && from_z < 0) continue;
        const int slab = (plane * s.size[0] + from_z) * s.size[1];
        for (int ty = 0; ty < s.taps[1]; ty += s.band) {
            const int rows = min(s.band, s.taps[1] - ty);
            const int lines = min(HEIGHT, s.out[1] - top) + rows - 1, count = lines * s.pitch.value;
            __syncthreads();
            const int x0 = left - s.lead[2], y0 = top + ty - s.lead[1];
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
                    const int t = s.tap_pitch.pop(row), tap = (tz * s.taps[1] + ty + row) * s.taps[2] + t;
                    const bool held = t < s.taps[2] && f < filters;
                    weights[f * s.band * s.tap_pitch.value + i] = held ? weight(o, s, first + f, tap, all_taps) : Value{};
                }
            __syncthreads();
            if (!works) continue;
            // Rows that only outputs beyond the image would read were not staged.
            const int reach = min(TILE_Y, s.out[1] - top - y) + rows - 1;
            for (int i = 0; i < reach; ++i) {
                const Value *row = patch + (y + i) * s.pitch.value + x;
                int t = 0;
                if (CHUNKED)
                    for (; t < s.chunks * CHUNK; t += CHUNK) add_row<CHUNK>(sums, row + t, weights + t, i, rows, s);
                add_row<REST>(sums, row + t, weights + t, i, rows, s);
            }
        }
    }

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

template <typename Read>
__device__ inline void add_taps(Value (&sums)[TILE_X], const Operands &o, const Stencil &s, int filter, int first, Read read) {
#pragma unroll
    for (int t = 0; t < REST; ++t) {
        const Value w = weight(o, s, filter, first + t, s.taps[0] * s.taps[1] * REST);
#pragma unroll
        for (int q = 0; q < TILE_X; ++q) {
            const Value value = read(t + q * ACROSS);
            if (!(SPARSE && w.is_zero())) add_product(sums[q], w, value);
        }
    }
}

// For a few taps, staging costs more than it saves. A thread takes TILE_X outputs, ACROSS apart.
KERNEL unstaged(Operands o, Stencil s) {
    int plane = blockIdx.x;
    const int filter = s.banks.pop(plane), x = s.tiles_x.pop(plane) * WIDTH + threadIdx.x % ACROSS;
    const int y = s.tiles_y.pop(plane) * HEIGHT + threadIdx.x / ACROSS, z = s.depth.pop(plane);
    const int channel = s.channels.remainder(plane) * s.multiplier + filter;
    if (y >= s.out[1]) return;
    const int x0 = x - s.lead[2];
    const bool clear = x0 >= 0 && x0 + (TILE_X - 1) * ACROSS + REST <= s.size[2];
    Value sums[TILE_X] = {};
    for (int tz = 0, tap = 0; tz < s.taps[0]; ++tz)
        for (int ty = 0; ty < s.taps[1]; ++ty, tap += REST) {
            const int from_z = within(z + tz - s.lead[0], s.size[0]), from_y = within(y + ty - s.lead[1], s.size[1]);
            const int row = ((plane * s.size[0] + from_z) * s.size[1] + from_y) * s.size[2];
            if (clear && (from_z | from_y) >= 0)
                add_taps(sums, o, s, channel, tap, [&](int i) { return read_value<IMAGE>(o.in, row + x0 + i); });
            else
                add_taps(sums, o, s, channel, tap, [&](int i) { return pixel(o, row, within(x0 + i, s.size[2]), from_y | from_z); });
        }
    const Blend blend(o);
    const int row = (((plane * s.multiplier + filter) * s.out[0] + z) * s.out[1] + y) * s.out[2];
#pragma unroll
    for (int q = 0; q < TILE_X; ++q)
        if (x + q * ACROSS < s.out[2]) write<1>(o, blend, row + x + q * ACROSS, sums + q, channel);
}
