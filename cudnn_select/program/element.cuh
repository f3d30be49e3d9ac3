// What all kernels share: the element type T, the type Real that sums are held in, and helpers.

#include "intrinsics.cuh"

#if defined(FLOAT16)
typedef unsigned short T;
typedef float Real;
__device__ inline Real widen(T value) { return half_to_float<false>(value); }
__device__ inline T narrow(Real value) { return float_to_half(value); }
#elif defined(BFLOAT16)
typedef unsigned short T;
typedef float Real;
__device__ inline Real widen(T value) { return __uint_as_float(unsigned(value) << 16); }
__device__ inline T narrow(Real value) {
#ifdef HAS_FLOAT_TO_BFLOAT
    return float_to_bfloat(value);
#else
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // ties to even
#endif
}
#else
#if defined(FLOAT32)
typedef float T;
#elif defined(FLOAT64)
typedef double T;
#else
#error "kernels take FLOAT16, BFLOAT16, FLOAT32 or FLOAT64"
#endif
typedef T Real;
__device__ inline Real widen(T value) { return value; }
__device__ inline T narrow(Real value) { return value; }
#endif

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS) void

typedef long long Wide;

// N elements in whole registers, so that moving them costs no packing or unpacking.
template <int N> struct Pack {
    static constexpr int BYTES = N * sizeof(T), WORDS = (BYTES + 3) / 4;
    unsigned words[WORDS];

    __device__ Real operator[](int e) const {
#if defined(FLOAT16)
        return e % 2 ? half_to_float<true>(words[e / 2]) : half_to_float<false>(words[e / 2]);
#elif defined(BFLOAT16)
        return __uint_as_float(e % 2 ? words[e / 2] & 0xffff0000 : words[e / 2] << 16);
#elif defined(FLOAT32)
        return __uint_as_float(words[e]);
#else
        return __hiloint2double(words[2 * e + 1], words[2 * e]);
#endif
    }
};

template <int N> __device__ inline Pack<N> narrow(const Real (&values)[N]) {
    Pack<N> pack;
#pragma unroll
    for (int w = 0; w < pack.WORDS; ++w) {
#if defined(FLOAT32)
        pack.words[w] = __float_as_uint(values[w]);
#elif defined(FLOAT64)
        pack.words[w] = w % 2 ? __double2hiint(values[w / 2]) : __double2loint(values[w / 2]);
#else
        pack.words[w] = join(narrow(values[2 * w]), N > 1 ? narrow(values[(2 * w + 1) % N]) : 0);
#endif
    }
    return pack;
}

// From memory that no other thread of the kernel writes, or zeros.
template <int N> __device__ inline Pack<N> load_if(bool wanted, const T *from) {
    Pack<N> pack = {};
    load_words<Pack<N>::BYTES>(wanted, from, pack.words);
    return pack;
}

template <int N> __device__ inline Pack<N> load(const T *from) {
    if constexpr (Pack<N>::BYTES == 2) {
        return {{*(const unsigned short *)from}};
    } else if constexpr (Pack<N>::BYTES == 4) {
        return {{*(const unsigned *)from}};
    } else if constexpr (Pack<N>::BYTES == 8) {
        const uint2 v = *(const uint2 *)from;
        return {{v.x, v.y}};
    } else {
        const uint4 v = *(const uint4 *)from;
        return {{v.x, v.y, v.z, v.w}};
    }
}

template <int N> __device__ inline void store(T *to, Pack<N> pack) {
    const unsigned *w = pack.words;
    if constexpr (Pack<N>::BYTES == 2) *(unsigned short *)to = w[0];
    else if constexpr (Pack<N>::BYTES == 4) *(unsigned *)to = w[0];
    else if constexpr (Pack<N>::BYTES == 8) *(uint2 *)to = uint2{w[0], w[1]};
    else *(uint4 *)to = uint4{w[0], w[1], w[2], w[3]};
}

template <int N> __device__ inline void store_if(bool wanted, T *to, Pack<N> pack) {
    store_words<Pack<N>::BYTES>(wanted, to, pack.words);
}

struct Operands {
    const T *in, *other;
    T *out;
    const T *bias;
    const T *sums;  // laid out as `out`, which it may be; only the repair step reads it
    double alpha, bias_scale, beta;
    int activate, mend;  // the check turns some ops and the repair off, to see what they hide
#ifdef MORE_OPERANDS
    MORE_OPERANDS  // the other ops' arrays, and then their numbers
#endif
};

__device__ inline float logistic(float x) { return quick_inverse(1 + quick_exp2(x * -1.44269504f)); }
__device__ inline double logistic(double x) { return 1 / (1 + exp(-x)); }

// Each leaves a NaN as it is.
__device__ inline Real activation(Real x, Real slope) {
#if defined(RELU)
    return x < 0 ? 0 : x;
#elif defined(RELU6)
    return x < 0 ? 0 : x > 6 ? 6 : x;
#elif defined(LEAKY_RELU)
    return x < 0 ? slope * x : x;
#elif defined(SILU)
    return x * logistic(x);
#elif defined(GELU)
    return x / 2 * (1 + erf(x * Real(0.70710678118654752440)));
#elif defined(TANH)
    return tanh(x);
#elif defined(SIGMOID)
    return logistic(x);
#else
    return x;
#endif
}

#ifdef GATE
__device__ inline Real gated(Real value, Real gate, Real leak) {
    return LEAKY_GATE ? (gate > 0 ? value : leak * value) : gate <= 0 ? 0 : value;
}
#endif

#ifndef RESIDUAL
#define RESIDUAL 0
#endif
#ifndef ACTIVATION
#define ACTIVATION 0
#endif

// The last step of a pass: out = activation(alpha * value + bias_scale * bias + beta * out + residual).
struct Blend {
    const Operands &o;
    Real alpha, bias_scale, beta, slope = 0;

    __device__ explicit Blend(const Operands &o) : o(o), alpha(o.alpha), bias_scale(o.bias_scale), beta(o.beta) {
#ifdef OF_ALPHA
        alpha *= Real(*o.of_alpha), bias_scale *= Real(*o.of_alpha);
#endif
#ifdef OF_BETA
        beta *= Real(*o.of_beta);
#endif
#if ACTIVATION
        slope = o.slope;
#endif
    }

    __device__ bool reads() const { return RESIDUAL || beta != 0; }
    __device__ bool needed() const { return ACTIVATION || reads() || alpha != 1 || o.bias; }

    __device__ Real bias(int channel) const {
#ifdef WIDE_BIAS
        return ((const Real *)o.bias)[channel];
#else
        return widen(o.bias[channel]);
#endif
    }

    __device__ Real shift(int channel) const { return o.bias ? bias_scale * bias(channel) : 0; }

    __device__ Real mix(Real value, Real added) const {
        const Real sum = alpha * value + added;
        return ACTIVATION && o.activate ? activation(sum, slope) : sum;
    }

    // Mixes the values that are bound for `to`. With beta 0 what is there, maybe NaN, is not read.
    template <int N>
    __device__ void mix(Real (&values)[N], const Real (&shifts)[N], const T *to, bool wanted = true) const {
        const Pack<N> old = load_if<N>(wanted && beta != 0, to);
#if RESIDUAL
        const Pack<N> residual = load_if<N>(wanted, o.residual + (to - o.out));
#else
        const Pack<N> residual = {};
#endif
#pragma unroll
        for (int e = 0; e < N; ++e) {
            const Real added = shifts[e] + beta * old[e];
            values[e] = mix(values[e], RESIDUAL ? added + residual[e] : added);
        }
    }

    __device__ T operator()(Real value, const T *to, int channel) const {
        Real values[] = {value};
        mix(values, {shift(channel)}, to);
        return narrow(values[0]);
    }

    // `channel_of` is called for each element in turn, if there is a bias.
    template <int N, typename Channel>
    __device__ Pack<N> operator()(Pack<N> pack, const T *to, Channel channel_of) const {
        Real values[N], shifts[N];
#pragma unroll
        for (int e = 0; e < N; ++e) values[e] = pack[e], shifts[e] = o.bias ? shift(channel_of(e)) : 0;
        mix(values, shifts, to);
        return narrow(values);
    }
};

struct Divisor {
    int value;
    unsigned multiplier, shift;

    __device__ int quotient(int n) const { return (__umulhi(n, multiplier) + n) >> shift; }
    __device__ int remainder(int n) const { return n - quotient(n) * value; }

    // Takes the lowest digit off n.
    __device__ int pop(int &n) const {
        const int rest = quotient(n), digit = n - rest * value;
        n = rest;
        return digit;
    }
};

// One index of a dense tensor, read from a position in it.
struct Digit {
    Divisor stride, extent;

    __device__ int of(int position) const { return extent.remainder(stride.quotient(position)); }
};

__device__ inline bool inside(int index, int size) { return unsigned(index) < unsigned(size); }

// The sum of all threads' values, in a fixed order. `shared` holds THREADS of them.
template <typename Number> __device__ inline Number block_sum(Number value, Number *shared) {
    shared[threadIdx.x] = value;
    for (int distance = THREADS / 2; distance; distance /= 2) {
        __syncthreads();
        if (threadIdx.x < distance) shared[threadIdx.x] += shared[threadIdx.x + distance];
    }
    __syncthreads();
    return shared[0];
}
