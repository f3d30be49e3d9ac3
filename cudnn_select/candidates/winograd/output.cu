// Turns the products back into tiles of the result, and does the store ops. `in` and `other` are
// the pass's own inputs, for tiles that must be summed directly. `sums` is the workspace.

#include "slab.cuh"

struct Output {
    Wide factors_at, products_at;  // bytes into the workspace
    int first_part, parts;         // of a sample's statistics: this slab's first, and those of all slabs
    Slab slab;
};

typedef float Sums[OUTPUTS][VECTOR];

// One of a tile's outputs.
struct Place {
    int z, y, x;

    __device__ Place(const Cell &cell, int i)
        : z(cell.first[0] + i / (MY * MX)), y(cell.first[1] + i / MX % MY), x(cell.first[2] + i % MX) {}

    __device__ bool is_in(const Slab &s) const {
        return (z < s.axes[0].out_size) & (y < s.axes[1].out_size) & (x < s.axes[2].out_size);
    }
};

// Says whether they can be trusted.
__device__ inline bool from_products(Sums &sums, const Operands &o, const Output &out, const Cell &cell) {
    const Slab &s = out.slab;
    const char *workspace = (const char *)o.sums;
    const Half *row = (const Half *)(workspace + out.products_at) + Wide(cell.row) * s.filters + cell.channel;
    const float *factors = (const float *)(workspace + out.factors_at) + factors_of(s, cell.sample) + cell.channel;
    Halves planes[PLANES] = {}, bits = {};
#pragma unroll
    for (int i = 0; i < PLANES; ++i) load_words<2 * VECTOR>(true, row + i * s.plane, planes[i].words);
#pragma unroll
    for (int i = 0; i < PLANES * Halves::WORDS; ++i)
        bits.words[i % Halves::WORDS] |= planes[i / Halves::WORDS].words[i % Halves::WORDS];
    bool is_faint = false;
    float nothing = 0;  // or NaN
#pragma unroll
    for (int e = 0; e < VECTOR; ++e) {
        const unsigned own = bits.words[e / 2] >> e % 2 * 16;
        is_faint |= bool(own & MAGNITUDE) & !(own & WELL_ABOVE_UNDERFLOW);
        float values[PLANES];
#pragma unroll
        for (int i = 0; i < PLANES; ++i) values[i] = planes[i][e];
        ALONG_EACH_AXIS(output, values);
#pragma unroll
        for (int i = 0; i < OUTPUTS; ++i) {
            sums[i][e] = factors[e] * values[(i / (MY * MX) * PY + i / MX % MY) * PX + i % MX];
            nothing += 0 * sums[i][e];
        }
    }
    return nothing == 0 && !is_faint;
}

// It stops once all are NaN, so that a tensor full of them costs little. Unless PADDED, as in a
// gradient, what lies outside the input is no term.
__device__ inline void directly(Sums &sums, const Operands &o, const Slab &s, const Cell &cell) {
    constexpr int STEP = 4;
    const int taps = s.axes[0].taps * s.axes[1].taps * s.axes[2].taps;
#pragma unroll
    for (int i = 0; i < OUTPUTS * VECTOR; ++i) sums[i / VECTOR][i % VECTOR] = 0;
    bool has_numbers = true;
#pragma unroll 1
    for (int tap = 0; tap < taps && has_numbers; ++tap) {
        const int dx = tap % s.axes[2].taps, dy = tap / s.axes[2].taps % s.axes[1].taps;
        const int dz = tap / s.axes[2].taps / s.axes[1].taps;
#pragma unroll 1
        for (int c = 0; c < s.channels; c += STEP) {
            Pack<STEP> weights[VECTOR];
#pragma unroll
            for (int e = 0; e < VECTOR; ++e)
                weights[e] = load_if<STEP>(true, o.other + (Wide(cell.channel + e) * taps + tap) * s.channels + c);
#pragma unroll
            for (int i = 0; i < OUTPUTS; ++i) {
                const Place place(cell, i);
                const Pixel pixel(o, s, cell.sample, place.z + dz, place.y + dy, place.x + dx);
                const Pack<STEP> pack = pixel.loaded(o, s, pixel.load<STEP>(c), c);
#pragma unroll
                for (int j = 0; j < STEP; ++j) {
#pragma unroll
                    for (int e = 0; e < VECTOR; ++e) sums[i][e] += PADDED || pixel.held ? pack[j] * weights[e][j] : 0;
                }
            }
        }
        has_numbers = false;
#pragma unroll
        for (int i = 0; i < OUTPUTS * VECTOR; ++i)
            has_numbers |= Place(cell, i / VECTOR).is_in(s) & sums[i / VECTOR][i % VECTOR] == sums[i / VECTOR][i % VECTOR];
    }
}

// Of each of a thread's channels. Deviations are from its first value, so an offset costs no precision.
struct Moments {
    float count = 0, centre[VECTOR] = {}, first[VECTOR] = {}, second[VECTOR] = {};

    __device__ void add(Pack<VECTOR> pack, bool is_first, bool wanted) {
        count += wanted;
#pragma unroll
        for (int e = 0; e < VECTOR; ++e) {
            if (is_first) centre[e] = pack[e];
            const float deviation = wanted ? pack[e] - centre[e] : 0;
            first[e] += deviation, second[e] += deviation * deviation;
        }
    }

    // A block's cells make one part, as statistics.cu takes it.
    __device__ void write(const Operands &o, const Output &out, const Cell &cell) const {
        __shared__ float4 parts[THREADS * VECTOR];
        const Slab &s = out.slab;
#pragma unroll
        for (int e = 0; e < VECTOR; ++e) {
            const float offset = count ? first[e] / count : 0;
            parts[threadIdx.x * VECTOR + e] = {centre[e] + offset, second[e] - offset * first[e], count, 0};
        }
        __syncthreads();
        const int width = s.lanes.value * VECTOR, start = cell.channel - cell.lane * VECTOR;
        for (int own = threadIdx.x; own < width && start + own < s.filters; own += blockDim.x) {
            const float middle = parts[own].x;
            float all = 0, sum = 0, squares = 0;
            for (int i = own; i < blockDim.x * VECTOR; i += width) {
                const float4 part = parts[i];
                const float deviation = part.x - middle;
                all += part.z, sum += part.z * deviation, squares += part.y + part.z * deviation * deviation;
            }
            const float offset = all ? sum / all : 0;
            const Wide part = Wide(cell.sample) * out.parts + out.first_part + cell.block;
            ((float4 *)o.sums)[part * s.filters + start + own] = {middle + offset, squares - offset * sum, all, 0};
        }
    }
};

__device__ inline void finish(Sums &sums, Moments &moments, const Operands &o, const Slab &s, const Cell &cell) {
#ifdef OUTPUT_PITCH
    const int pitch = OUTPUT_PITCH;
#else
    const int pitch = s.filters;
#endif
    const Blend blend(o);
    const auto index_of = [&](Place at) {
        const int pixel = ((cell.sample * s.axes[0].out_size + at.z) * s.axes[1].out_size + at.y) * s.axes[2].out_size + at.x;
        return Wide(pixel) * pitch + cell.channel;
    };
    float shifts[VECTOR];
#pragma unroll
    for (int e = 0; e < VECTOR; ++e) shifts[e] = blend.shift(cell.channel + e);
    Pack<VECTOR> packs[OUTPUTS];
#pragma unroll
    for (int i = 0; i < OUTPUTS; ++i) {
        const Place place(cell, i);
#ifdef GAIN
#pragma unroll
        for (int e = 0; e < VECTOR; ++e) sums[i][e] *= o.gain[cell.channel + e];
#endif
        blend.mix(sums[i], shifts, o.out + index_of(place), place.is_in(s));
#pragma unroll
        for (int e = 0; e < VECTOR; ++e)
            sums[i][e] = with_store_ops(o, sums[i][e], cell.channel + e, place.is_in(s) ? index_of(place) + e : 0);
        packs[i] = narrow(sums[i]);
    }
#pragma unroll
    for (int i = 0; i < OUTPUTS; ++i) {
        const Place place(cell, i);
        store_if(place.is_in(s), o.out + index_of(place), packs[i]);
        if (STATISTICS) moments.add(packs[i], i == 0, place.is_in(s));
    }
}

#undef KERNEL
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, BLOCKS) void

KERNEL winograd_output(Operands o, Output out) {
    const Slab &s = out.slab;
    const Cell cell(s, s.filters);
    if (cell.sample >= s.samples) return;
    Moments moments;
    if (cell.exists && Place(cell, 0).is_in(s)) {
        Sums sums;
        if (!from_products(sums, o, out, cell) && o.mend) directly(sums, o, s, cell);
        finish(sums, moments, o, s, cell);
    }
    if (STATISTICS) moments.write(o, out, cell);
}
