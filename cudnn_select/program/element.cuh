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
#else
typedef double T;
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

// From one of the kernel's inputs, or zeros.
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
    double alpha, bias_scale, beta;
};

// The last step of a pass: out = alpha * value + bias_scale * bias + beta * out.
struct Blend {
    Real alpha, bias_scale, beta;
    const T *bias;

    __device__ explicit Blend(const Operands &o)
        : alpha(o.alpha), bias_scale(o.bias_scale), beta(o.beta), bias(o.bias) {}

    __device__ bool needed() const { return alpha != 1 || beta != 0 || bias; }

    __device__ Real shift(int channel) const { return bias ? bias_scale * widen(bias[channel]) : 0; }

    // With beta 0 the old value, which may be NaN, must not be read: pass 0.
    __device__ Real mix(Real value, Real shift, Real old) const {
        return alpha * value + shift + beta * old;
    }

    __device__ T operator()(Real value, const T *old, int channel) const {
        return narrow(mix(value, shift(channel), beta != 0 ? widen(*old) : 0));
    }

    template <int N, typename Channel>
    __device__ Pack<N> operator()(Pack<N> values, const T *old, Channel channel_of) const {
        const Pack<N> before = beta != 0 ? load<N>(old) : Pack<N>{};
        Real results[N];
#pragma unroll
        for (int e = 0; e < N; ++e) results[e] = mix(values[e], bias ? shift(channel_of(e)) : 0, before[e]);
        return narrow(results);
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
