// F(M, 3) along each axis whose M is 2 or 4; an axis with 1 is left to the products.
//
// Between the steps values are float16, so each sample and each filter is scaled by a power of two.
// That only sways the speed. Whatever still leaves float16's range, above or below, shows in the
// products, as a NaN does, and the output kernel then sums that tile directly.

#include "edges.cuh"

constexpr int points(int m) { return m == 1 ? 1 : m + 2; }

constexpr int PZ = points(MZ), PY = points(MY), PX = points(MX);
constexpr int PLANES = PZ * PY * PX, OUTPUTS = MZ * MY * MX;

// With 0, infinity and their negatives, these have under half the error of the usual 1 and 2.
constexpr float NEAR = 0.625f, FAR = 1.5f, NEAR2 = NEAR * NEAR, FAR2 = FAR * FAR;

// Each works in place, on values that lie STEP apart.
template <int M> struct Transform {
    template <int STEP> static __device__ void input(float *) {}
    template <int STEP> static __device__ void filter(float *) {}
    template <int STEP> static __device__ void output(float *) {}
};

template <> struct Transform<2> {
    template <int STEP> static __device__ void input(float *v) {
        const float a = v[0], b = v[STEP], c = v[2 * STEP], d = v[3 * STEP];
        v[0] = a - c, v[STEP] = b + c, v[2 * STEP] = c - b, v[3 * STEP] = d - b;
    }

    template <int STEP> static __device__ void filter(float *v) {
        const float even = (v[0] + v[2 * STEP]) / 2, odd = v[STEP] / 2;
        v[3 * STEP] = v[2 * STEP], v[STEP] = even + odd, v[2 * STEP] = even - odd;
    }

    template <int STEP> static __device__ void output(float *v) {
        v[0] += v[STEP] + v[2 * STEP];
        v[STEP] += v[3 * STEP] - v[2 * STEP];
    }
};

template <> struct Transform<4> {
    template <int STEP> static __device__ void input(float *v) {
        const float a = v[0], b = v[STEP], c = v[2 * STEP], d = v[3 * STEP], e = v[4 * STEP];
        const float near_even = e - FAR2 * c, near_odd = d - FAR2 * b;
        const float far_even = e - NEAR2 * c, far_odd = d - NEAR2 * b;
        v[0] = NEAR2 * FAR2 * a + (e - (NEAR2 + FAR2) * c);
        v[STEP] = near_even + NEAR * near_odd, v[2 * STEP] = near_even - NEAR * near_odd;
        v[3 * STEP] = far_even + FAR * far_odd, v[4 * STEP] = far_even - FAR * far_odd;
        v[5 * STEP] = NEAR2 * FAR2 * b + (v[5 * STEP] - (NEAR2 + FAR2) * d);
    }

    template <int STEP> static __device__ void filter(float *v) {
        constexpr float OF_NEAR = 1 / (2 * NEAR2 * (NEAR2 - FAR2)), OF_FAR = 1 / (2 * FAR2 * (FAR2 - NEAR2));
        const float a = v[0], b = v[STEP], c = v[2 * STEP];
        v[0] = a * (1 / (NEAR2 * FAR2));
        v[STEP] = OF_NEAR * (a + NEAR2 * c + NEAR * b), v[2 * STEP] = OF_NEAR * (a + NEAR2 * c - NEAR * b);
        v[3 * STEP] = OF_FAR * (a + FAR2 * c + FAR * b), v[4 * STEP] = OF_FAR * (a + FAR2 * c - FAR * b);
        v[5 * STEP] = c;
    }

    template <int STEP> static __device__ void output(float *v) {
        const float near_even = v[STEP] + v[2 * STEP], near_odd = v[STEP] - v[2 * STEP];
        const float far_even = v[3 * STEP] + v[4 * STEP], far_odd = v[3 * STEP] - v[4 * STEP];
        v[0] += near_even + far_even;
        v[STEP] = NEAR * near_odd + FAR * far_odd;
        v[2 * STEP] = NEAR2 * near_even + FAR2 * far_even;
        v[3 * STEP] = NEAR2 * NEAR * near_odd + (FAR2 * FAR * far_odd + v[5 * STEP]);
    }
};

// Applies one of them along every axis. The compiler drops the lines that nothing reads.
#define ALONG_EACH_AXIS(step, v)                                                                 \
    _Pragma("unroll") for (int i = 0; i < PZ * PY; ++i) Transform<MX>::step<1>(v + i * PX);      \
    _Pragma("unroll") for (int i = 0; i < PZ * PX; ++i)                                          \
        Transform<MY>::step<PX>(v + i / PX * PY * PX + i % PX);                                  \
    _Pragma("unroll") for (int i = 0; i < PY * PX; ++i) Transform<MZ>::step<PY * PX>(v + i)

// VECTOR channels of one plane.
struct Halves {
    static constexpr int WORDS = VECTOR / 2;
    unsigned words[WORDS];

    __device__ float operator[](int e) const {
        return e % 2 ? half_to_float<true>(words[e / 2]) : half_to_float<false>(words[e / 2]);
    }
};

typedef unsigned short Half;

// Of a float16: any bit of the first makes it nonzero, and any of the second at least 2^-11.
constexpr unsigned MAGNITUDE = 0x7fff, WELL_ABOVE_UNDERFLOW = 0x7000;

constexpr int LARGEST_SHIFT = 100;

// 2^(127 - biased), which brings a number with that biased exponent to between 1 and 2.
__device__ inline float scale_for(int biased) {
    return __uint_as_float(127 + max(-LARGEST_SHIFT, min(LARGEST_SHIFT, 127 - biased)) << 23);
}

__device__ inline int exponent_of(float value) { return __float_as_uint(value) >> 23 & 255; }
