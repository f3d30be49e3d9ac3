// All that needs PTX or CUDA's own syntax. Leaving out CUDA's headers keeps compiling quick.

#define DYNAMIC_SHARED(name) extern __shared__ __align__(16) unsigned char name[]

template <bool UPPER> __device__ inline float half_to_float(unsigned pair) {
    float value;
    if (UPPER)
        asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; cvt.f32.f16 %0, b; }" : "=f"(value) : "r"(pair));
    else
        asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; cvt.f32.f16 %0, a; }" : "=f"(value) : "r"(pair));
    return value;
}

__device__ inline unsigned join(unsigned short lower, unsigned short upper) {
    unsigned pair;
    asm("mov.b32 %0, {%1, %2};" : "=r"(pair) : "h"(lower), "h"(upper));
    return pair;
}

// Loads from memory that this kernel does not write, or leaves `w` as it is. Written as an `if`,
// each load gets its own copy of the address arithmetic, and waits for the one before it.
#define IF_WANTED(flag, step) "{ .reg .pred p; setp.ne.b32 p, " flag ", 0; @p " step "; }"
template <int BYTES> __device__ inline void load_words(bool wanted, const void *from, unsigned *w) {
    const int flag = wanted;
    if constexpr (BYTES == 2)
        asm(IF_WANTED("%2", "ld.global.nc.u16 %0, [%1]") : "+r"(w[0]) : "l"(from), "r"(flag));
    else if constexpr (BYTES == 4)
        asm(IF_WANTED("%2", "ld.global.nc.u32 %0, [%1]") : "+r"(w[0]) : "l"(from), "r"(flag));
    else if constexpr (BYTES == 8)
        asm(IF_WANTED("%3", "ld.global.nc.v2.u32 {%0, %1}, [%2]")
            : "+r"(w[0]), "+r"(w[1]) : "l"(from), "r"(flag));
    else
        asm(IF_WANTED("%5", "ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4]")
            : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3]) : "l"(from), "r"(flag));
}

template <int BYTES> __device__ inline void store_words(bool wanted, void *to, const unsigned *w) {
    const int flag = wanted;
    if constexpr (BYTES == 2)
        asm volatile(IF_WANTED("%1", "st.global.u16 [%0], %2") : : "l"(to), "r"(flag), "r"(w[0]));
    else if constexpr (BYTES == 4)
        asm volatile(IF_WANTED("%1", "st.global.u32 [%0], %2") : : "l"(to), "r"(flag), "r"(w[0]));
    else if constexpr (BYTES == 8)
        asm volatile(IF_WANTED("%1", "st.global.v2.u32 [%0], {%2, %3}")
                     : : "l"(to), "r"(flag), "r"(w[0]), "r"(w[1]));
    else
        asm volatile(IF_WANTED("%1", "st.global.v4.u32 [%0], {%2, %3, %4, %5}")
                     : : "l"(to), "r"(flag), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
}

// These flush subnormals, which halves their cost.
__device__ inline float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ inline float quick_inverse(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ inline unsigned short float_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

#if __CUDA_ARCH__ >= 800
__device__ inline unsigned floats_to_halves(float lower, float upper) {
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(upper), "f"(lower));
    return pair;
}

#define HAS_FLOAT_TO_BFLOAT
__device__ inline unsigned short float_to_bfloat(float value) {
    unsigned short bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

// Copies of 16 bytes, or of zeros, from an input into shared memory. `wait_for_copies` returns
// when all but this thread's last PENDING groups have arrived. What is REUSED stays in L1.
#if __CUDA_ARCH__ >= 800
template <bool REUSED = false> __device__ inline void begin_copy(bool wanted, const void *from, void *to) {
    const unsigned address = __cvta_generic_to_shared(to), bytes = wanted ? 16 : 0;
    if (REUSED)
        asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" : : "r"(address), "l"(from), "r"(bytes) : "memory");
    else
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(address), "l"(from), "r"(bytes) : "memory");
}

__device__ inline void end_copy_group() { asm volatile("cp.async.commit_group;" : : : "memory"); }

template <int PENDING> __device__ inline void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}
#else
template <bool REUSED = false> __device__ inline void begin_copy(bool wanted, const void *from, void *to) {
    *(uint4 *)to = wanted ? *(const uint4 *)from : uint4{};
}

__device__ inline void end_copy_group() {}

template <int PENDING> __device__ inline void wait_for_copies() {}
#endif

// Four 8x8 matrices of 16-bit elements from shared memory, transposed. Each lane names one row.
__device__ inline void load_transposed(unsigned *to, const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(unsigned(__cvta_generic_to_shared(row))) : "memory");
}

__device__ inline void prefetch(const void *from) { asm volatile("prefetch.global.L2 [%0];" : : "l"(from)); }

#if __CUDA_ARCH__ >= 800
__device__ inline unsigned round_to_tf32(unsigned word) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
    return word;
}
#endif

// A warp adds the product of a 16x16 and a 16x8 matrix to its sums; in TF32, of 16x8 and 8x8.
#if defined(BFLOAT16)
#define MMA_TYPES ".row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, "
#elif defined(FLOAT32)
#define MMA_TYPES ".row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, "
#else
#define MMA_TYPES ".row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, "
#endif
#if defined(FLOAT32)
#define MMA_SHAPE "m16n8k8"
#else
#define MMA_SHAPE "m16n8k16"
#endif
__device__ inline void multiply_add(float *c, const unsigned *a, const unsigned *b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned." MMA_SHAPE MMA_TYPES "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
    for (int i = 0; i < 2; ++i)
        asm("mma.sync.aligned.m16n8k8" MMA_TYPES "{%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
#endif
}
