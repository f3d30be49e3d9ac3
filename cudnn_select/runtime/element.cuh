// What all kernels share: the element type T, the type Real that sums are held in, and helpers.

#include "intrinsics.cuh"

#if defined(FLOAT16)
typedef unsigned short T;
typedef float Real;
__device__ inline Real widen(T value) { return half_to_float(value); }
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

template <int N> struct alignas(N * sizeof(T)) Pack {
    T at[N];
};

// Loads and stores go through a plain word, or the compiler splits them into elements.
template <int BYTES> struct WordOf;
template <> struct WordOf<2> { typedef unsigned short Type; };
template <> struct WordOf<4> { typedef unsigned Type; };
template <> struct WordOf<8> { typedef uint2 Type; };
template <> struct WordOf<16> { typedef uint4 Type; };

template <int N> __device__ inline Pack<N> load(const T *from) {
    typedef typename WordOf<N * sizeof(T)>::Type Word;
    union { Word word; Pack<N> pack; } both = {*(const Word *)from};
    return both.pack;
}

template <int N> __device__ inline void store(T *to, Pack<N> pack) {
    typedef typename WordOf<N * sizeof(T)>::Type Word;
    union { Pack<N> pack; Word word; } both = {pack};
    *(Word *)to = both.word;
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

    // With beta 0 the old value, which may be NaN, is never read.
    __device__ T operator()(Real value, const T *old, int channel) const {
        value *= alpha;
        if (bias) value += bias_scale * widen(bias[channel]);
        if (beta != 0) value += beta * widen(*old);
        return narrow(value);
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
