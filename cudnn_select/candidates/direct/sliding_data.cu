// The forward pass and, with BACKWARD, the data gradient. A thread holds the sums of every output
// row that is under way; each step adds its inputs to them all, and writes out the oldest.

#include "sliding.cuh"

constexpr int HELD = DEPTH * OUT_ROWS;

KERNEL convolve(Operands o, Sliding s) {
    DYNAMIC_SHARED(shared);
    const Place place(s);
    typedef Feed<PIXELS> Rows;
    T *const staged = (T *)shared + STAGES * IN_ROWS * Rows::SIZE;
    for (int i = threadIdx.x * CHUNK; i < STRIP * TAPS; i += THREADS * CHUNK)
        begin_copy(true, o.other + place.strip * TAPS + i, staged + i);

    // Steps that read only padding add nothing: the first few are skipped, and the last only write.
    const int end = place.end + DEPTH - 1, due = place.first + DEPTH - 1;
    const int first = max(place.first, min(due, -s.in.row / IN_ROWS));
    const int dry = min(end, (s.in.height - s.in.row + IN_ROWS - 1) / IN_ROWS);
    Rows rows(s.in, o.in, place, s.in.row + first * IN_ROWS, s.in.column + place.band * ADVANCE);
    const auto fetch = [&](T *stage) {
#pragma unroll
        for (int a = 0; a < IN_ROWS; ++a) rows.next(stage + a * Rows::SIZE);
    };
    Ring<IN_ROWS * Rows::SIZE, decltype(fetch)> ring((T *)shared, dry - first, fetch);

    const Blend blend(o);
    const int channel = place.strip + place.lane;
    Real weights[TAPS][VECTOR], bias[VECTOR], sums[HELD][COLUMNS][VECTOR] = {};
#pragma unroll
    for (int e = 0; e < VECTOR; ++e) bias[e] = blend.shift(channel + e);
    ring.wait();
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap)
#pragma unroll
        for (int e = 0; e < VECTOR; ++e)
            weights[tap][e] = widen(staged[(place.lane + e) * TAPS + stored_tap(tap)]);

    const int column = s.out.column + (place.band + place.across) * COLUMNS;
    int row = s.out.row + place.first * OUT_ROWS;
    T *out = o.out + s.out.at(place.n, row, column) + channel;
    const auto write = [&]() {
#pragma unroll
        for (int b = 0; b < OUT_ROWS; ++b, ++row, out += s.out.width * CHANNELS) {
            if (OUT_ROWS > 1 && !inside(row, s.out.height)) continue;
            if (blend.reads()) {
#pragma unroll
                for (int q = 0; q < COLUMNS; ++q)
                    blend.mix(sums[b][q], bias, out + q * CHANNELS, inside(column + q, s.out.width));
            } else if (blend.needed()) {
                each_output([&](int q, int e) { sums[b][q][e] = blend.mix(sums[b][q][e], bias[e]); });
            }
#pragma unroll
            for (int q = 0; q < COLUMNS; ++q)
                store_if(inside(column + q, s.out.width), out + q * CHANNELS, narrow(sums[b][q]));
        }
    };
    // This costs nothing before a sum: the first product simply lands in another register.
    const auto age = [&](int i) {
        each_output([&](int q, int e) {
            sums[i][q][e] = i + OUT_ROWS < HELD ? sums[(i + OUT_ROWS) % HELD][q][e] : Real(-0.0);
        });
    };

    int step = first;
#pragma unroll 1
    for (; step < dry; ++step) {
        const T *stage = ring.take() + place.across * ADVANCE * STRIP + place.lane;
#pragma unroll
        for (int a = 0; a < IN_ROWS; ++a) {
            Real inputs[REACH][VECTOR];
            read_pixels(inputs, stage + a * Rows::SIZE);
#pragma unroll
            for (int i = 0; i < HELD; ++i) {
                if (a == 0) age(i);
                const int r = BACKWARD ? i : (DEPTH - 1 - i) * STRIDE_H + a;
                if (r >= TAPS_H) continue;
#pragma unroll
                for (int t = 0; t < TAPS_W; ++t)
                    each_output([&](int q, int e) {
                        if (BACKWARD && (q - t) % STRIDE_W) return;
                        const int j = BACKWARD ? (q - t) / STRIDE_W + (TAPS_W - 1) / STRIDE_W
                                               : q * STRIDE_W + t;
                        sums[i][q][e] += inputs[j][e] * weights[r * TAPS_W + t][e];
                    });
            }
        }
        if (step >= due) write();
    }
#pragma unroll 1
    for (; step < end; ++step) {
#pragma unroll
        for (int i = 0; i < HELD; ++i) age(i);
        if (step >= due) write();
    }
}
