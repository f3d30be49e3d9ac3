// The filter gradient. A thread holds the last DEPTH rows of dy, and each step multiplies them all
// by its rows of x. A block then writes one row of partial sums; no atomics, so the bits repeat.
//
// UNROLL steps share one shift of those rows. The block adds up AT_ONCE taps at a time.

#include "sliding.cuh"

KERNEL correlate(Operands o, Sliding s) {
    DYNAMIC_SHARED(shared);
    const Place place(s);
    typedef Feed<PIXELS> Rows;
    typedef Feed<ACROSS * COLUMNS> Gradients;
    constexpr int X_SIZE = IN_ROWS * Rows::SIZE;
    Rows rows(s.in, o.in, place, s.in.row + place.first * IN_ROWS, s.in.column + place.band * ADVANCE);
    Gradients gradients(s.out, o.other, place, place.first, place.band * COLUMNS);
    const auto fetch = [&](T *stage) {
#pragma unroll
        for (int a = 0; a < IN_ROWS; ++a) rows.next(stage + a * Rows::SIZE);
        gradients.next(stage + X_SIZE);
    };
    Ring<X_SIZE + Gradients::SIZE, decltype(fetch)> ring((T *)shared, place.end - place.first, fetch);

    Real sums[TAPS][VECTOR] = {}, held[DEPTH - 1 + UNROLL][COLUMNS][VECTOR];
    const int column = (place.band + place.across) * COLUMNS;
#pragma unroll
    for (int i = 0; i < DEPTH - 1; ++i) {
        const int row = place.first - (DEPTH - 1) + i;
        const int width = inside(row, s.out.height) ? s.out.width : 0;
        const T *dy = o.other + s.out.at(place.n, row, column) + place.strip + place.lane;
#pragma unroll
        for (int q = 0; q < COLUMNS; ++q) {
            const Pack<VECTOR> pack = load_if<VECTOR>(column + q < width, dy + q * CHANNELS);
#pragma unroll
            for (int e = 0; e < VECTOR; ++e) held[i][q][e] = pack[e];
        }
    }

    const auto add_step = [&](int oldest) {
        const T *stage = ring.take() + place.lane;
        read_pixels(held[oldest + DEPTH - 1], stage + X_SIZE + place.across * COLUMNS * STRIP);
#pragma unroll
        for (int a = 0; a < IN_ROWS; ++a) {
            Real inputs[REACH][VECTOR];
            read_pixels(inputs, stage + a * Rows::SIZE + place.across * ADVANCE * STRIP);
#pragma unroll
            for (int i = 0; i < DEPTH; ++i) {
                const int r = (DEPTH - 1 - i) * STRIDE_H + a;
                if (r >= TAPS_H) continue;
                each_output([&](int q, int e) {
#pragma unroll
                    for (int t = 0; t < TAPS_W; ++t)
                        sums[r * TAPS_W + t][e] += held[oldest + i][q][e] * inputs[q * STRIDE_W + t][e];
                });
            }
        }
    };
#pragma unroll 1
    for (int left = place.end - place.first; left > 0; left -= UNROLL) {
#pragma unroll
        for (int i = 0; i < UNROLL; ++i) {
            add_step(i);
            if (left == i + 1) goto summed;
        }
#pragma unroll
        for (int i = 0; i < DEPTH - 1; ++i)
            each_output([&](int q, int e) { held[i][q][e] = held[i + UNROLL][q][e]; });
    }

summed:
    constexpr int PITCH = THREADS * VECTOR | 1;
    Real *const table = (Real *)shared;
    Real *const partial = (Real *)o.out + (Wide(place.part) * CHANNELS + place.strip) * TAPS;
#pragma unroll
    for (int start = 0; start < TAPS; start += AT_ONCE) {
        const int count = TAPS - start < AT_ONCE ? TAPS - start : AT_ONCE;
        __syncthreads();
#pragma unroll
        for (int t = 0; t < count; ++t)
#pragma unroll
            for (int e = 0; e < VECTOR; ++e)
                table[t * PITCH + threadIdx.x * VECTOR + e] = sums[start + t][e];
        __syncthreads();
#pragma unroll 2
        for (unsigned i = threadIdx.x; i < STRIP * count; i += THREADS) {
            const int channel = i / count, t = i % count;
            Real total = 0;
#pragma unroll
            for (int other = 0; other < ACROSS; ++other) total += table[t * PITCH + other * STRIP + channel];
            partial[channel * TAPS + stored_tap(start + t)] = total;
        }
    }
}
