// Borders, and arrays that are stored in another type than T. The ops in fusion/ set the macros.

#include "element.cuh"

#ifndef IMAGE
#define IMAGE 0
#endif
#ifndef WEIGHTS
#define WEIGHTS 0
#endif
#ifndef RESULT
#define RESULT 0
#endif
#ifndef BORDER
#define BORDER ZEROS
#endif
#ifndef HISTORY
#define HISTORY 0
#endif
#ifndef SPARSE
#define SPARSE 0
#endif

enum Border { ZEROS, CONSTANT, NEAREST, WRAP, REFLECT, MIRROR };

template <int KIND> struct Stored { typedef T Type; };
template <> struct Stored<1> { typedef unsigned char Type; };
template <> struct Stored<2> { typedef signed char Type; };
template <> struct Stored<3> { typedef unsigned short Type; };
template <> struct Stored<4> { typedef short Type; };
template <> struct Stored<5> { typedef int Type; };
template <> struct Stored<6> { typedef float Type; };
template <> struct Stored<7> { typedef double Type; };

constexpr int COMPLEX64 = 10;  // it and the next have parts of kinds 6 and 7
constexpr bool EXACT = 1 <= RESULT && RESULT <= 5;

template <int KIND, typename Index> __device__ inline Real read_as(const T *array, Index at) {
    if constexpr (KIND == 0) return widen(array[at]);
    else if constexpr (KIND == 8) return half_to_float<false>(((const unsigned short *)array)[at]);
    else if constexpr (KIND == 9) return __uint_as_float(((const unsigned short *)array)[at] << 16);
    else return Real(((const typename Stored<KIND>::Type *)array)[at]);
}

#ifndef COMPLEX
#define COMPLEX 0
#endif

constexpr int PARTS = 1 + COMPLEX;

struct alignas(PARTS * sizeof(Real)) Value {
    Real at[PARTS];

    __device__ void conjugate() { at[COMPLEX] *= COMPLEX ? -1 : 1; }
    __device__ bool is_nan() const { return at[0] != at[0] && at[COMPLEX] != at[COMPLEX]; }
    __device__ bool is_zero() const { return at[0] == 0 && at[COMPLEX] == 0; }
};

template <int KIND, typename Index> __device__ inline Value read_value(const T *array, Index at) {
    if constexpr (COMPLEX && KIND == 0) return ((const Value *)array)[at];
    else if constexpr (KIND < COMPLEX64) return {{read_as<KIND>(array, at)}};
    else return {{read_as<KIND - 4>(array, 2 * Wide(at)), read_as<KIND - 4>(array, 2 * Wide(at) + 1)}};
}

// An integer drops the fraction, and wraps around as C's do.
template <int KIND, typename Index> __device__ inline void write_as(T *array, Index at, Real value) {
    typedef typename Stored<KIND>::Type Type;
    if constexpr (KIND == 0) array[at] = narrow(value);
    else if constexpr (KIND <= 5) ((Type *)array)[at] = Type(Wide(value));
    else ((Type *)array)[at] = value;
}

// The index that stands in for one beyond the ends, or -1 for the fill.
__device__ inline int within(int index, int size, int border = BORDER) {
    if (inside(index, size)) return index;
    if (border <= CONSTANT) return -1;
    if (border == NEAREST || size == 1) return index < 0 ? 0 : size - 1;
    const int period = border == WRAP ? size : border == REFLECT ? 2 * size : 2 * size - 2;
    index %= period;
    index += index < 0 ? period : 0;
    return index < size ? index : period - index - (border == REFLECT);
}

__device__ inline Value fill_of(const Operands &o) {
    Value fill = {};
#ifdef FILL
    if (BORDER == CONSTANT) fill.at[COMPLEX] = o.imaginary_fill, fill.at[0] = o.fill;
#endif
    return fill;
}

// The ops that bring their own code.
__device__ inline Real with_load_ops(const Operands &o, Real value, int channel, Wide index, int plane, Wide pixel) {
#ifdef LOAD_OPS
    LOAD_OPS
#endif
    return value;
}

__device__ inline Real with_store_ops(const Operands &o, Real value, int channel, Wide index) {
#ifdef STORE_OPS
    if (o.activate) { STORE_OPS }
#endif
    return value;
}

__device__ inline Real add_product(Real sum, Real a, Real b) {
    return EXACT ? __dadd_rn(sum, __dmul_rn(a, b)) : sum + a * b;
}

__device__ inline void add_product(Value &sum, const Value &a, const Value &b) {
    sum.at[0] = add_product(sum.at[0], a.at[0], b.at[0]);
    if (COMPLEX) {
        sum.at[0] -= a.at[COMPLEX] * b.at[COMPLEX];
        sum.at[COMPLEX] += a.at[0] * b.at[COMPLEX];
        sum.at[COMPLEX] += a.at[COMPLEX] * b.at[0];
    }
}

constexpr double NEGLIGIBLE = 0x1p-52;  // a weight that ndimage takes for zero

__device__ inline bool is_negligible(const Value &weight) {
    return SPARSE && fabs(weight.at[0]) <= NEGLIGIBLE && fabs(weight.at[COMPLEX]) <= NEGLIGIBLE;
}
