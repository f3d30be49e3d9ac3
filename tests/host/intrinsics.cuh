// Stands in for CUDA so that our kernels' own source runs on the CPU. The threads of a block are
// coroutines that take turns at each barrier.

#include <algorithm>
#include <cmath>
#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ucontext.h>
#include <vector>

#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static
#define DYNAMIC_SHARED(name) unsigned char *name = dynamic_shared

using std::erf;
using std::max;
using std::min;
using std::tanh;

inline float quick_exp2(float x) { return exp2f(x); }
inline float quick_inverse(float x) { return 1 / x; }

struct Index { int x, y, z; };
struct alignas(8) int2 { int x, y; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };

static Index threadIdx, blockIdx, blockDim, gridDim;
static unsigned char *dynamic_shared;

inline int2 make_int2(int x, int y) { return {x, y}; }
inline int4 make_int4(int x, int y, int z, int w) { return {x, y, z, w}; }
template <typename Number> Number __dadd_rn(Number a, Number b) { return a + b; }
template <typename Number> Number __dmul_rn(Number a, Number b) { return a * b; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

template <typename To, typename From> To same_bits(From value) {
    To result;
    memcpy(&result, &value, sizeof result);
    return result;
}

inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline double __hiloint2double(unsigned high, unsigned low) { return same_bits<double>(uint2{low, high}); }
inline unsigned __double2loint(double value) { return same_bits<uint2>(value).x; }
inline unsigned __double2hiint(double value) { return same_bits<uint2>(value).y; }
inline unsigned join(unsigned short lower, unsigned short upper) { return lower | unsigned(upper) << 16; }

template <bool UPPER> float half_to_float(unsigned pair) {
    return same_bits<_Float16>((unsigned short)(pair >> 16 * UPPER));
}

template <int BYTES> void store_words(bool wanted, void *to, const unsigned *words) {
    if (wanted && (size_t)to % BYTES) abort();
    if (wanted) memcpy(to, words, BYTES);
}

template <int BYTES> void load_words(bool wanted, const void *from, unsigned *words) {
    if (wanted && (size_t)from % BYTES) abort();
    if (wanted) memcpy(words, from, BYTES);
}

template <typename Words> void __stcs(Words *to, Words words) { store_words<sizeof words>(true, to, &words.x); }

inline unsigned short float_to_half(float x) { return same_bits<unsigned short>(_Float16(x)); }
inline unsigned floats_to_halves(float lower, float upper) { return join(float_to_half(lower), float_to_half(upper)); }
template <typename Number> void atomicAdd(Number *to, Number value) { *to += value; }

static jmp_buf scheduler, threads[256];
static bool finished[256];

inline void __syncthreads() {
    if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

// Warps may have come different distances, but the lanes of each keep step.
inline void __syncwarp() { __syncthreads(); }
inline void prefetch(const void *) {}
inline unsigned round_to_tf32(unsigned word) { return (word & 0x7f800000) == 0x7f800000 ? word : word + 0x1000; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
    unsigned word = 0;
    for (int i = 0; i < 4; ++i) word |= (((unsigned long long)high << 32 | low) >> (picks >> 4 * i & 7) * 8 & 255) << 8 * i;
    return word;
}

// A copy spoils its target at once and arrives as late as it may, which shows up a missing wait.
struct Copy { const void *from; void *to; int group; };
static std::vector<Copy> copies[256];
static int copy_groups[256];

template <bool REUSED = false> void begin_copy(bool wanted, const void *from, void *to) {
    if ((size_t)to % 16 || (wanted && (size_t)from % 16)) abort();
    memset(to, 0x7f, 16);
    copies[threadIdx.x].push_back({wanted ? from : nullptr, to, copy_groups[threadIdx.x]});
}

inline void end_copy_group() { ++copy_groups[threadIdx.x]; }

template <int PENDING> void wait_for_copies() {
    auto &waiting = copies[threadIdx.x];
    while (!waiting.empty() && waiting[0].group < copy_groups[threadIdx.x] - PENDING) {
        waiting[0].from ? memcpy(waiting[0].to, waiting[0].from, 16) : memset(waiting[0].to, 0, 16);
        waiting.erase(waiting.begin());
    }
}

template <typename Number> Number __shfl_xor_sync(unsigned, Number value, int distance) {
    static Number values[256];
    values[threadIdx.x] = value;
    __syncthreads();
    value = values[threadIdx.x ^ distance];
    __syncthreads();
    return value;
}

inline bool __syncthreads_or(bool own) {
    static bool votes[256];
    votes[threadIdx.x] = own;
    __syncthreads();
    const bool any = std::count(votes, votes + blockDim.x, true);
    __syncthreads();
    return any;
}

// What each thread of this one's warp has passed.
template <typename Value> const Value *share(Value value) {
    static Value values[256];
    __syncthreads();
    values[threadIdx.x] = value;
    __syncthreads();
    return values + threadIdx.x / 32 * 32;
}

inline void load_transposed(unsigned *to, const void *row) {
    if ((size_t)row % 16) abort();
    const auto rows = share((const unsigned short *)row) + threadIdx.x % 4 * 2;
    for (int m = 0, column = threadIdx.x % 32 / 4; m < 4; ++m)
        to[m] = join(rows[8 * m][column], rows[8 * m + 1][column]);
    __syncthreads();
}

inline float element(unsigned pair, int k) {
#if defined(FLOAT32)
    return k % 2 ? 0 : __uint_as_float(pair & 0xffffe000);
#elif defined(BFLOAT16)
    return __uint_as_float(pair >> k % 2 * 16 << 16);
#else
    return half_to_float<false>(pair >> k % 2 * 16);
#endif
}

inline void multiply_add(float *c, const unsigned *a, const unsigned *b) {
    struct Parts { unsigned a[4], b[2]; };
    const Parts *warp = share(Parts{{a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
    const int lane = threadIdx.x % 32;
    for (int i = 0; i < 4; ++i)
        for (int k = 0; k < 16; ++k)
            c[i] += element(warp[lane / 4 * 4 + k % 8 / 2].a[k / 8 * 2 + i / 2], k)
                * element(warp[(lane % 4 * 2 + i % 2) * 4 + k % 8 / 2].b[k / 8], k);
}

static void (*job)();

static void resume() {
    if (!_setjmp(scheduler)) _longjmp(threads[threadIdx.x], 1);
}

// Each thread gets its stack once, and then runs one job after another.
static void start_threads() {
    constexpr int STACK = 1 << 16;
    static char stacks[256][STACK];
    for (threadIdx.x = 0; threadIdx.x < 256; ++threadIdx.x) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {stacks[threadIdx.x], 0, STACK};
        makecontext(&context, +[] {
            for (;; finished[threadIdx.x] = true) __syncthreads(), job();
        }, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
}

template <typename First, typename Second>
int run_grid(void (*kernel)(First, Second), First *first, Second *second, const int *launch) {
    constexpr int GUARD = 4096;
    static struct { void (*kernel)(First, Second); First *first; Second *second; } call;
    if (!job) start_threads();
    call = {kernel, first, second};
    job = [] { call.kernel(*call.first, *call.second); };
    gridDim = {launch[0], launch[1], launch[2]}, blockDim = {launch[3], 1, 1};
    std::vector<int4> shared((launch[4] + GUARD) / 16 + 1);
    dynamic_shared = (unsigned char *)shared.data();
    for (int block = 0; block < gridDim.x * gridDim.y * gridDim.z; ++block) {
        blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
        memset(dynamic_shared, 0xff, launch[4] + GUARD);
        std::fill_n(finished, blockDim.x, false);
        while (!std::all_of(finished, finished + blockDim.x, [](bool done) { return done; }))
            for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x)
                if (!finished[threadIdx.x]) resume();
        for (int t = 0; t < blockDim.x; ++t)
            if (!copies[t].empty()) abort();
        for (int i = 0; i < GUARD; ++i)
            if (dynamic_shared[launch[4] + i] != 0xff) return 1;
    }
    return 0;
}

#define EXPORT(kernel) \
    extern "C" int first_size_##kernel() { return sizeof(Operands); } \
    extern "C" int run_##kernel(void *first, void *second, const int *launch) { \
        return run_grid_untyped(kernel, first, second, launch); \
    }

template <typename First, typename Second>
int run_grid_untyped(void (*kernel)(First, Second), void *first, void *second, const int *launch) {
    return run_grid(kernel, (First *)first, (Second *)second, launch);
}
