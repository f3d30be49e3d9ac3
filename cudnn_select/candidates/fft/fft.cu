// What surrounds the transforms: cutting tiles, the product of spectra, and the way back out.
// A plane is one tile of one channel.

#include "edges.cuh"

constexpr int EACH = 4;

struct alignas(2 * sizeof(Real)) Pair {
    Real re, im;
};

// Place j of tile t holds position t * advance + sign * j + offset of a tensor that has `spread` - 1
// zeros between its elements. Places from `extent` on are zero. `reversed` counts j back from 0.
struct Source {
    Divisor length, tiles, spread;
    int advance, sign, offset, extent, size, step;

    __device__ int index(int tile, int j, bool reversed) const {
        j = reversed && j ? length.value - j : j;
        if (j >= extent) return -1;
        int position = tile * advance + sign * j + offset;
        if (spread.value == 1) return KERNEL_SIDE ? (inside(position, size) ? position : -1) : within(position, size);
        return position >= 0 && spread.pop(position) == 0 && position < size ? position : -1;
    }
};

struct Cutting {
    Source axes[3];
    Divisor quarter, channels;
    int threads, sample_step, channel_step, reversed, conjugate;
};

// Planes are in the order of sample, tile and channel.
KERNEL cut(Operands o, Cutting c) {
    int rest = blockIdx.x * THREADS + threadIdx.x;
    if (rest >= c.threads) return;
    const Source &z = c.axes[0], &y = c.axes[1], &x = c.axes[2];
    const int start = c.quarter.pop(rest);
    Value *const row = (Value *)o.out + rest * x.length.value;
    const int jy = y.length.pop(rest), jz = z.length.pop(rest), channel = c.channels.pop(rest);
    const int tx = x.tiles.pop(rest), ty = y.tiles.pop(rest), tz = z.tiles.pop(rest);
    const int iy = y.index(ty, jy, c.reversed), iz = z.index(tz, jz, c.reversed);
    const int base = rest * c.sample_step + channel * c.channel_step + iz * z.step + iy * y.step;
    Value values[EACH];
#pragma unroll
    for (int e = 0; e < EACH; ++e) {
        const int j = start + e * c.quarter.value, ix = j < x.length.value ? x.index(tx, j, c.reversed) : -1;
        const bool held = (ix | iy | iz) >= 0;
        values[e] = read_value<KERNEL_SIDE ? WEIGHTS : IMAGE>(o.in, held ? base + ix * x.step : 0);
        if (!held) values[e] = KERNEL_SIDE ? Value{} : fill_of(o);
        if (c.conjugate) values[e].conjugate();
    }
#pragma unroll
    for (int e = 0; e < EACH; ++e)
        if (start + e * c.quarter.value < x.length.value) row[start + e * c.quarter.value] = values[e];
}

// out[u, group, v] = the sum over i of a[u, group, i] * b[v, group, i], for each frequency. The
// steps are those of u or v, of the group, and of i; for `out`, of u, the group and v.
struct Product {
    Divisor frequencies, blocks_v, groups;
    int threads, count_v, terms;
    int a[3], b[3], out[3];
    int volume;  // of one transform, which leaves the result that much too large
};

KERNEL multiply(Operands o, Product p) {
    int u = blockIdx.x * THREADS + threadIdx.x;
    if (u >= p.threads) return;
    const int f = p.frequencies.pop(u), v = p.blocks_v.pop(u) * SHARE, group = p.groups.pop(u);
    const Pair *a = (const Pair *)o.in + (u * p.a[0] + group * p.a[1] + f);
    const Pair *b = (const Pair *)o.other + (v * p.b[0] + group * p.b[1] + f);
    Pair sums[SHARE] = {};
#pragma unroll 4
    for (int i = 0; i < p.terms; ++i) {
        const Pair left = a[i * p.a[2]];
#pragma unroll
        for (int e = 0; e < SHARE; ++e) {
            const Pair right = b[i * p.b[2] + (v + e < p.count_v ? e : 0) * p.b[0]];
            sums[e].re += left.re * right.re - left.im * right.im;
            sums[e].im += left.re * right.im + left.im * right.re;
        }
    }
    const Real scale = Real(1.0 / p.volume);
#pragma unroll
    for (int e = 0; e < SHARE; ++e)
        if (v + e < p.count_v)
            ((Pair *)o.out)[u * p.out[0] + group * p.out[1] + (v + e) * p.out[2] + f] = {scale * sums[e].re, scale * sums[e].im};
}

// Element i of an axis of the result is at position i * step + offset along the tiles.
struct Target {
    Divisor size, advance;
    int step, offset, tile_step, place_step;

    __device__ int place(int &rest) const {
        int tile = size.pop(rest) * step + offset;
        const int j = advance.pop(tile);
        return tile * tile_step + j * place_step;
    }
};

struct Pasting {
    Target axes[3];
    Divisor channels;
    int count, sample_step, channel_step, channels_last;
};

KERNEL paste(Operands o, Pasting p) {
    const int first = blockIdx.x * EACH * THREADS + threadIdx.x;
    Value values[EACH];
    int channels[EACH];
#pragma unroll
    for (int e = 0; e < EACH; ++e) {
        int rest = min(first + e * THREADS, p.count - 1), at = 0;
        if (p.channels_last) channels[e] = p.channels.pop(rest);
#pragma unroll
        for (int d = 2; d >= 3 - RANK; --d) at += p.axes[d].place(rest);
        if (!p.channels_last) channels[e] = p.channels.pop(rest);
        values[e] = ((const Value *)o.in)[at + rest * p.sample_step + channels[e] * p.channel_step];
    }
    const Blend blend(o);
#pragma unroll
    for (int e = 0; e < EACH; ++e) {
        if (first + e * THREADS >= p.count) break;
        T *const to = o.out + (first + e * THREADS) * PARTS;
        Real shifts[PARTS];
#pragma unroll
        for (int part = 0; part < PARTS; ++part) shifts[part] = blend.shift(channels[e] * PARTS + part);
        if (blend.needed()) blend.mix(values[e].at, shifts, to);
        store(to, narrow(values[e].at));
    }
}
