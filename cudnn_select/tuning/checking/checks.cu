// Test data, and what a candidate's output is held against. Simple and 64-bit rather than fast.

#include "element.cuh"

struct Range {
    Wide count;
    int seed;
};

#define FOR_EACH(i, count) \
    for (Wide i = Wide(blockIdx.x) * THREADS + threadIdx.x; i < count; i += Wide(gridDim.x) * THREADS)

__device__ inline int random_bits(Wide i, int seed) {
    unsigned long long bits = (i + (Wide(seed) << 48)) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93ull;
    return (bits ^ bits >> 32) * 0xd6e8feb86659fd93ull >> 32;
}

// out = beta + alpha * (uniform on [-1, 1))
KERNEL fill(Operands o, Range r) {
    FOR_EACH(i, r.count) {
        const Real uniform = Real(random_bits(i, r.seed)) * Real(1.0 / 2147483648.0);
        o.out[i] = narrow(Real(o.beta) + Real(o.alpha) * uniform);
    }
}

struct Exact {
    Wide count;
    int seed, most;
    Wide stride, extent;  // of the axis that no sum runs over
    Wide terms;           // or 0 for no signs
};

// out = alpha * (a whole number up to `most`) * sign. The signs make each half of a sum large, and
// its even and odd terms too, so that the parts are large however an engine shares them out.
KERNEL fill_exactly(Operands o, Exact r) {
    FOR_EACH(i, r.count) {
        int value = __umulhi(random_bits(i, r.seed), r.most + 1);
        if (r.terms) {
            const Wide term = (i / (r.stride * r.extent) * r.stride + i % r.stride) % r.terms;
            value *= (2 * term < r.terms ? 1 : -1) + (term % 2 ? 1 : -1);
        }
        o.out[i] = narrow(Real(o.alpha) * value);
    }
}

// Counts the elements, NaN among them, that are further than alpha from beta.
KERNEL count_outside(Operands o, Range r) {
    double found = 0;
    FOR_EACH(i, r.count) {
        const Real distance = widen(o.in[i]) - Real(o.beta);
        if (!(distance <= Real(o.alpha) && -distance <= Real(o.alpha))) ++found;
    }
    if (found) atomicAdd((double *)o.out, found);
}

struct Guards {
    Wide count;
    int seed;
    const unsigned char *at[4];
};

// Counts the bytes that are no longer 0xff.
KERNEL count_changed(Operands o, Guards r) {
    FOR_EACH(i, r.count)
        for (const unsigned char *guard : r.at)
            if (guard[i] != 0xff) atomicAdd((double *)o.out, 1.0);
}

KERNEL pick(Operands o, Range r) {
    FOR_EACH(i, r.count) ((double *)o.out)[i] = widen(o.in[((const Wide *)o.other)[i]]);
}

enum Written { X, W, Y };

struct Definition {
    Wide x[5], w[5], y[5];  // strides
    Wide size[3], out_size[3], kernel[3], stride[3], pad[3], dilation[3];
    Wide n, c, k;  // c and k within a group
    Wide written, mirrored, terms, complex, conjugated, cropped;
};

// One product of an output's sum, straight from the definition of a convolution. Unless it is
// `held`, its first input lies outside the tensor.
struct Term {
    Wide a, b;
    bool held = true;

    __device__ Term(const Definition &p, const Wide *at, Wide rest) {
        Wide x = 0, w = 0, y = 0;
        for (int d = 2; d >= 0; --d) {
            const Wide extent = p.written == W ? p.out_size[d] : p.kernel[d], digit = rest % extent;
            rest /= extent;
            const Wide tap = p.written == W ? at[2 + d] : digit;
            const Wide reach = (p.mirrored ? p.kernel[d] - 1 - tap : tap) * p.dilation[d] - p.pad[d];
            const Wide out = p.written == W ? digit
                           : p.written == Y ? at[2 + d] : (at[2 + d] - reach) / p.stride[d];
            const Wide in = out * p.stride[d] + reach;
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
    }
};

#define FOR_EACH_TERM(term) \
    for (Wide term = blockIdx.y * THREADS + threadIdx.x; term < p.terms; term += gridDim.y * THREADS)

// These take one output for each blockIdx.x. The bias pointer holds the five indices of each.

// Writes zeros over all that the output reads. What meets the padding counts, unless that is cropped.
KERNEL clear_window(Operands o, Definition p) {
    const int parts = 1 + p.complex;
    FOR_EACH_TERM(i) {
        const Term term(p, (const Wide *)o.bias + 5 * blockIdx.x, i);
        for (int part = 0; part < parts; ++part) {
            if (term.held) ((T *)o.in)[parts * term.a + part] = 0;
            if (term.held || !p.cropped) ((T *)o.other)[parts * term.b + part] = 0;
        }
    }
}

// Writes alpha over one element of the first input that the output reads, if it finds one.
KERNEL plant(Operands o, Definition p) {
    for (Wide i = 0; i < 1024 && threadIdx.x == 0 && blockIdx.y == 0; ++i) {
        const Term term(p, (const Wide *)o.bias + 5 * blockIdx.x, (p.terms / 2 + i) % p.terms);
        if (!term.held) continue;
        ((T *)o.in)[(1 + p.complex) * term.a] = narrow(Real(o.alpha));
        return;
    }
}

// Sums it in float64.
KERNEL reference(Operands o, Definition p) {
    __shared__ double sums[THREADS];
    double sum = 0;
    FOR_EACH_TERM(i) {
        const auto [a, b, held] = Term(p, (const Wide *)o.bias + 5 * blockIdx.x, i);
        if (!held) continue;
        if (!p.complex) {
            sum += double(widen(o.in[a])) * widen(o.other[b]);
            continue;
        }
        // A gradient conjugates the input that is not dy.
        const int sign = p.conjugated ? -1 : 1;
        const double a_re = widen(o.in[2 * a]), a_im = widen(o.in[2 * a + 1]) * (p.written == W ? -sign : 1);
        const double b_re = widen(o.other[2 * b]), b_im = widen(o.other[2 * b + 1]) * (p.written == X ? -sign : sign);
        sum += blockIdx.x % 2 ? a_re * b_im + a_im * b_re : a_re * b_re - a_im * b_im;
    }
    sum = block_sum(sum, sums);
    if (threadIdx.x == 0) atomicAdd((double *)o.out + blockIdx.x, sum);
}
