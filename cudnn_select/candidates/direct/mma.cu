// The filter gradient of channels-last 16-bit tensors, as a matrix product that sums over pixels:
//
//     dw[k, (tap, c)] = sum of dy[pixel, k] * x[the pixel that the tap reads, c]
//
// A block takes a tile of ROWS by COLUMNS weights and a share of the pixels, which stream through
// a ring of STAGES in shared memory. It writes float32 partial sums; no atomics, so the bits repeat.
// The grid's axes are the tiles, the shares and the groups.

#include "element.cuh"

struct Axis {
    Divisor out_size, taps;
    int size, stride, dilation, pad;
};

struct Product {
    Axis axis[3];
    Divisor group_channels;
    int x_channels, y_channels;
    int rows, columns;  // of one group's result
    Divisor across;     // tiles
    int pixels, steps, mirrored;
};

constexpr int PIXELS = 32, CHUNK = 8;
// The odd chunk in each pitch keeps the eight rows of a matrix in different banks.
constexpr int Y_PITCH = ROWS + CHUNK, X_PITCH = COLUMNS + CHUNK;
constexpr int STAGE = PIXELS * (Y_PITCH + X_PITCH);
constexpr int WARPS_DOWN = ROWS > 64 ? 2 : 1, WARPS_ACROSS = THREADS / 32 / WARPS_DOWN;
constexpr int DOWN = ROWS / WARPS_DOWN / 16, ACROSS = COLUMNS / WARPS_ACROSS / 16;
constexpr int LANES = 8, OWN = COLUMNS / CHUNK / LANES;  // threads on one pixel of x, and their chunks

KERNEL correlate(Operands o, Product s) {
    DYNAMIC_SHARED(shared);
    int tile = blockIdx.x;
    const int first_column = s.across.pop(tile) * COLUMNS, first_row = tile * ROWS;
    const int first = blockIdx.y * s.steps * PIXELS, end = min(s.pixels, first + s.steps * PIXELS);
    const T *x = o.in + blockIdx.z * s.group_channels.value;
    const T *dy = o.other + (blockIdx.z * s.rows + first_row);

    // A thread always fetches the same taps: their offset in x, and their reach on each axis.
    int offsets[OWN], reach[OWN][3];
#pragma unroll
    for (int j = 0; j < OWN; ++j) {
        int tap = first_column + (j * LANES + threadIdx.x % LANES) * CHUNK, step = s.x_channels;
        const bool exists = tap < s.columns;
        offsets[j] = s.group_channels.pop(tap);
#pragma unroll
        for (int d = 2; d >= 0; --d) {
            const Axis &axis = s.axis[d];
            const int r = axis.taps.pop(tap);
            reach[j][d] = (s.mirrored ? axis.taps.value - 1 - r : r) * axis.dilation - axis.pad;
            offsets[j] += reach[j][d] * step, step *= axis.size;
        }
        if (!exists) reach[j][0] = 1 << 30;
    }

    const auto fetch = [&](int start, T *stage) {
#pragma unroll
        for (int i = 0; i < PIXELS * ROWS / CHUNK / THREADS; ++i) {
            const int index = (i * THREADS + threadIdx.x) * CHUNK, p = index / ROWS, k = index % ROWS;
            begin_copy(start + p < end && first_row + k < s.rows,
                       dy + (Wide(start + p) * s.y_channels + k), stage + p * Y_PITCH + k);
        }
#pragma unroll
        for (int i = 0; i < PIXELS * LANES / THREADS; ++i) {
            const int p = (i * THREADS + threadIdx.x) / LANES;
            int n = start + p;
            const int w = s.axis[2].out_size.pop(n) * s.axis[2].stride;
            const int h = s.axis[1].out_size.pop(n) * s.axis[1].stride;
            const int d = s.axis[0].out_size.pop(n) * s.axis[0].stride;
            const int at = (((n * s.axis[0].size + d) * s.axis[1].size + h) * s.axis[2].size + w) * s.x_channels;
            T *to = stage + PIXELS * Y_PITCH + p * X_PITCH + threadIdx.x % LANES * CHUNK;
#pragma unroll
            for (int j = 0; j < OWN; ++j) {
                const bool held = (start + p < end) & inside(d + reach[j][0], s.axis[0].size)
                    & inside(h + reach[j][1], s.axis[1].size) & inside(w + reach[j][2], s.axis[2].size);
                begin_copy<true>(held, x + (at + offsets[j]), to + j * LANES * CHUNK);
            }
        }
    };

    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int row = warp / WARPS_ACROSS * DOWN * 16, column = warp % WARPS_ACROSS * ACROSS * 16;
    const int y_at = (lane % 8 + lane / 16 * 8) * Y_PITCH + row + lane / 8 % 2 * 8;
    const int x_at = PIXELS * Y_PITCH + lane % 16 * X_PITCH + column + lane / 16 * 8;
    T *const ring = (T *)shared;
    float sums[DOWN][2 * ACROSS][4] = {};
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; ++i) {
        if (first + i * PIXELS < end) fetch(first + i * PIXELS, ring + i * STAGE);
        end_copy_group();
    }
#pragma unroll 1
    for (int start = first, i = 0; start < end; start += PIXELS, ++i) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();  // which also shows that every thread has finished with the last stage
        const int ahead = start + (STAGES - 1) * PIXELS;
        if (ahead < end) fetch(ahead, ring + unsigned(i + STAGES - 1) % STAGES * STAGE);
        end_copy_group();
        const T *stage = ring + unsigned(i) % STAGES * STAGE;
#pragma unroll
        for (int p = 0; p < PIXELS; p += 16) {
            unsigned left[DOWN][4], right[ACROSS][4];
#pragma unroll
            for (int m = 0; m < DOWN; ++m) load_transposed(left[m], stage + y_at + p * Y_PITCH + m * 16);
#pragma unroll
            for (int n = 0; n < ACROSS; ++n) load_transposed(right[n], stage + x_at + p * X_PITCH + n * 16);
#pragma unroll
            for (int m = 0; m < DOWN; ++m)
#pragma unroll
                for (int n = 0; n < 2 * ACROSS; ++n) multiply_add(sums[m][n], left[m], right[n / 2] + n % 2 * 2);
        }
    }

    float *const partial = (float *)o.out + (Wide(blockIdx.y) * s.y_channels + blockIdx.z * s.rows) * s.columns;
#pragma unroll
    for (int m = 0; m < 2 * DOWN; ++m)
#pragma unroll
        for (int n = 0; n < 2 * ACROSS; ++n) {
            const int k = first_row + row + m * 8 + lane / 4, j = first_column + column + n * 8 + lane % 4 * 2;
            const float *pair = sums[m / 2][n] + m % 2 * 2;
            const unsigned words[2] = {__float_as_uint(pair[0]), __float_as_uint(pair[1])};
            store_words<8>(k < s.rows && j < s.columns, partial + (k * s.columns + j), words);
        }
}
