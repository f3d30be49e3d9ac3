// Test data, and what a candidate's output is held against. Simple and 64-bit rather than fast.

#include "edges.cuh"

// The kind of an array is known only as a kernel runs, so that one compilation serves them all.
template <int KIND = 0> __device__ inline Real read(int kind, const T *array, Wide at) {
    if constexpr (KIND < 7)
        if (kind != KIND) return read<KIND + 1>(kind, array, at);
    return read_as<KIND>(array, at);
}

template <int KIND = 0> __device__ inline void write(int kind, const T *array, Wide at, Real value) {
    if constexpr (KIND < 7)
        if (kind != KIND) return write<KIND + 1>(kind, array, at, value);
    write_as<KIND>((T *)array, at, value);
}

struct Range {
    Wide count;
    int kind, seed;
    double scale, centre;
};

#define FOR_EACH(i, count) \
    for (Wide i = Wide(blockIdx.x) * THREADS + threadIdx.x; i < count; i += Wide(gridDim.x) * THREADS)

__device__ inline int random_bits(Wide i, int seed) {
    unsigned long long bits = (i + (Wide(seed) << 48)) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93ull;
    return (bits ^ bits >> 32) * 0xd6e8feb86659fd93ull >> 32;
}

// out = centre + scale * (uniform on [-1, 1))
KERNEL fill(Operands o, Range r) {
    FOR_EACH(i, r.count) {
        const Real uniform = Real(random_bits(i, r.seed)) * Real(1.0 / 2147483648.0);
        write(r.kind, o.out, i, Real(r.centre) + Real(r.scale) * uniform);
    }
}

struct Exact : Range {
    Wide most;
    Wide stride, extent;  // of the axis that no sum runs over
    Wide terms;           // or 0 for no signs
};

// out = scale * (a whole number up to `most`) * sign. The signs make each half of a sum large, and
// its even and odd terms too, so that the parts are large however an engine shares them out.
KERNEL fill_exactly(Operands o, Exact r) {
    FOR_EACH(i, r.count) {
        int value = __umulhi(random_bits(i, r.seed), int(r.most) + 1);
        if (r.terms) {
            const Wide term = (i / (r.stride * r.extent) * r.stride + i % r.stride) % r.terms;
            value *= (2 * term < r.terms ? 1 : -1) + (term % 2 ? 1 : -1);
        }
        o.out[i] = narrow(Real(r.scale) * value);
    }
}

// Counts the elements, NaN among them, that are further than `scale` from `centre`.
KERNEL count_outside(Operands o, Range r) {
    double found = 0;
    FOR_EACH(i, r.count) {
        const Real distance = read(r.kind, o.in, i) - Real(r.centre);
        if (!(distance <= Real(r.scale) && -distance <= Real(r.scale))) ++found;
    }
    if (found) atomicAdd((double *)o.out, found);
}

struct Guards : Range {
    const unsigned char *at[4];
};

// Counts the bytes that are no longer 0xff.
KERNEL count_changed(Operands o, Guards r) {
    FOR_EACH(i, r.count)
        for (const unsigned char *guard : r.at)
            if (guard[i] != 0xff) atomicAdd((double *)o.out, 1.0);
}

KERNEL pick(Operands o, Range r) {
    FOR_EACH(i, r.count) ((double *)o.out)[i] = read(r.kind, o.in, ((const Wide *)o.other)[i]);
}

struct Moments : Range {
    Wide samples, channels, picked;
};

// For `picked` channels of samples, spread over all: the two statistics that `other` claims, and
// the sums of the `count` values and of their squares.
KERNEL moments(Operands o, Moments r) {
    __shared__ double sums[2][THREADS];
    const Wide all = r.samples * r.channels, which = (all - 1) * blockIdx.y / max(r.picked - 1, Wide(1));
    const T *values = o.in + which / r.channels * r.count * r.channels + which % r.channels;
    double first = 0, second = 0, *to = (double *)o.out + 4 * blockIdx.y;
    FOR_EACH(i, r.count) {
        const double value = widen(values[i * r.channels]);
        first += value, second += value * value;
    }
    first = block_sum(first, sums[0]), second = block_sum(second, sums[1]);
    if (threadIdx.x) return;
    to[0] = ((const float *)o.other)[which], to[1] = ((const float *)o.other)[all + which];
    atomicAdd(to + 2, first), atomicAdd(to + 3, second);
}

enum Written { X, W, Y };

struct Definition {
    Wide x[5], w[5], y[5];  // strides
    Wide size[3], out_size[3], kernel[3], stride[3], pad[3], dilation[3];
    Wide n, c, k, channels;  // c and k within a group, and all of x's
    Wide written, mirrored, terms, complex, conjugated, cropped, border;
    Wide kind[2], parts[2];  // of each input
    const Wide *indices;     // five for each output
    Wide frames;             // of the history
    const T *history;
    double fill[2], planted;
};

// One product of an output's sum, straight from the definition of a convolution. Unless it is
// `held`, its first input lies outside the tensor: maybe at `earlier`, in the history.
struct Term {
    Wide a, b;
    Wide channel, plane, pixel = 0, earlier = -1;  // of the first input
    bool held = true;

    __device__ Term(const Definition &p, const Wide *at, Wide rest) {
        Wide x = 0, w = 0, y = 0, pixels = 1;
        bool is_earlier = false;
        for (int d = 2; d >= 0; --d) {
            const Wide extent = p.written == W ? p.out_size[d] : p.kernel[d], digit = rest % extent;
            rest /= extent;
            const Wide tap = p.written == W ? at[2 + d] : digit;
            const Wide reach = (p.mirrored ? p.kernel[d] - 1 - tap : tap) * p.dilation[d] - p.pad[d];
            const Wide out = p.written == W ? digit
                           : p.written == Y ? at[2 + d] : (at[2 + d] - reach) / p.stride[d];
            Wide in = out * p.stride[d] + reach;
            if (p.border) in = within(in, p.size[d], p.border);
            is_earlier = d == 0 && held && -p.frames <= in && in < 0;
            pixel += in * pixels, pixels *= p.size[d];
            held &= 0 <= in && in < p.size[d] && 0 <= out && out < p.out_size[d];
            held &= p.written != X || in == at[2 + d];
            x += in * p.x[2 + d], w += tap * p.w[2 + d], y += out * p.y[2 + d];
        }
        const Wide n = p.written == W ? rest : at[0];
        const Wide k = p.written == W ? at[0] : p.written == Y ? at[1] : at[1] / p.c * p.k + rest;
        const Wide c = p.written == Y ? rest : at[1] % p.c;
        x += n * p.x[0] + (k / p.k * p.c + c) * p.x[1];
        w += k * p.w[0] + c * p.w[1];
        y += n * p.y[0] + k * p.y[1];
        a = p.written == X ? y : x, b = p.written == W ? y : w;
        channel = p.written == X ? k : k / p.k * p.c + c;
        if (is_earlier) earlier = ((n + 1) * p.frames * p.size[1] * p.size[2] + pixel) * p.channels + channel;
        plane = n * p.channels + channel, pixel += n * pixels;
    }
};

#define FOR_EACH_TERM(term) \
    for (Wide term = blockIdx.y * THREADS + threadIdx.x; term < p.terms; term += gridDim.y * THREADS)

// These take one output for each blockIdx.x.

// Writes zeros over all that the output reads. What meets the padding counts, unless that is cropped.
KERNEL clear_window(Operands o, Definition p) {
    FOR_EACH_TERM(i) {
        const Term term(p, p.indices + 5 * blockIdx.x, i);
        for (int part = 0; part < p.parts[0] && term.held; ++part) write(p.kind[0], o.in, p.parts[0] * term.a + part, 0);
        for (int part = 0; part < p.parts[1] && (term.held || !p.cropped); ++part)
            write(p.kind[1], o.other, p.parts[1] * term.b + part, 0);
    }
}

// Writes `planted` over one element of the first input that the output reads, if it finds one.
KERNEL plant(Operands o, Definition p) {
    for (Wide i = 0; i < 1024 && threadIdx.x == 0 && blockIdx.y == 0; ++i) {
        const Term term(p, p.indices + 5 * blockIdx.x, (p.terms / 2 + i) % p.terms);
        if (!term.held) continue;
        write(p.kind[0], o.in, p.parts[0] * term.a, p.planted);
        return;
    }
}

// Sums it in float64.
KERNEL reference(Operands o, Definition p) {
    __shared__ double sums[THREADS];
    double sum = 0;
    FOR_EACH_TERM(i) {
        const Term term(p, p.indices + 5 * blockIdx.x, i);
        if (!term.held && term.earlier < 0 && p.border != CONSTANT) continue;
        const auto part_of = [&](int input, Wide at, int part) -> double {
            if (input == 0 && !term.held) return term.earlier < 0 ? p.fill[part] : widen(p.history[term.earlier]);
            if (part >= p.parts[input]) return 0;
            const Real value = read(p.kind[input], input ? o.other : o.in, p.parts[input] * at + part);
            return input ? value : with_load_ops(o, value, term.channel, at, term.plane, term.pixel);
        };
        const double a_re = part_of(0, term.a, 0), b_re = part_of(1, term.b, 0);
        if (!p.complex) {
            sum += a_re * b_re;
            continue;
        }
        // A gradient conjugates the input that is not dy.
        const int sign = p.conjugated ? -1 : 1;
        const double a_im = part_of(0, term.a, 1) * (p.written == W ? -sign : 1);
        const double b_im = part_of(1, term.b, 1) * (p.written == X ? -sign : sign);
        sum += blockIdx.x % 2 ? a_re * b_im + a_im * b_re : a_re * b_re - a_im * b_im;
    }
    sum = block_sum(sum, sums);
    if (threadIdx.x == 0) atomicAdd((double *)o.out + blockIdx.x, sum);
}
