// Stands in for CUDA so that our kernels' own source runs on the CPU. The threads of a block are
// coroutines that take turns at each barrier.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ucontext.h>
#include <vector>

#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static
#define DYNAMIC_SHARED(name) unsigned char *name = dynamic_shared

using std::max;
using std::min;

struct Index { int x, y; };
struct alignas(8) int2 { int x, y; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

static Index threadIdx, blockIdx, blockDim, gridDim;
static unsigned char *dynamic_shared;

inline int2 make_int2(int x, int y) { return {x, y}; }
inline int4 make_int4(int x, int y, int z, int w) { return {x, y, z, w}; }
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

inline unsigned short float_to_half(float x) { return same_bits<unsigned short>(_Float16(x)); }
template <typename Number> void atomicAdd(Number *to, Number value) { *to += value; }

static ucontext_t scheduler, threads[256];
static bool finished[256];

inline void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }

// A copy spoils its target at once and arrives as late as it may, which shows up a missing wait.
struct Copy { const void *from; void *to; int group; };
static std::vector<Copy> copies[256];
static int copy_groups[256];

inline void begin_copy(bool wanted, const void *from, void *to) {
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

template <typename First, typename Second>
int run_grid(void (*kernel)(First, Second), First *first, Second *second, const int *launch) {
    constexpr int STACK = 1 << 16, GUARD = 4096;
    static std::vector<char> stacks(256 * STACK);
    static struct { void (*kernel)(First, Second); First *first; Second *second; } call;
    call = {kernel, first, second};
    gridDim = {launch[0], launch[1]}, blockDim = {launch[2], 1};
    std::vector<int4> shared((launch[3] + GUARD) / 16 + 1);
    dynamic_shared = (unsigned char *)shared.data();
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
            memset(dynamic_shared, 0xff, launch[3] + GUARD);
            for (int t = 0; t < blockDim.x; ++t) {
                getcontext(&threads[t]);
                threads[t].uc_stack = {&stacks[t * STACK], 0, STACK};
                threads[t].uc_link = &scheduler;
                finished[t] = false;
                makecontext(&threads[t], +[] {
                    call.kernel(*call.first, *call.second);
                    finished[threadIdx.x] = true;
                }, 0);
            }
            while (!std::all_of(finished, finished + blockDim.x, [](bool done) { return done; }))
                for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x)
                    if (!finished[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]);
            for (int t = 0; t < blockDim.x; ++t)
                if (!copies[t].empty()) abort();
            for (int i = 0; i < GUARD; ++i)
                if (dynamic_shared[launch[3] + i] != 0xff) return 1;
        }
    return 0;
}

#define EXPORT(kernel) \
    extern "C" int run_##kernel(void *first, void *second, const int *launch) { \
        return run_grid_untyped(kernel, first, second, launch); \
    }

template <typename First, typename Second>
int run_grid_untyped(void (*kernel)(First, Second), void *first, void *second, const int *launch) {
    return run_grid(kernel, (First *)first, (Second *)second, launch);
}
