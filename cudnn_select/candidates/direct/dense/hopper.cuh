// The instructions of sm_90a that the dense kernels use. Shared memory goes by 32-bit addresses.

#include "element.cuh"

#define INLINE __device__ __forceinline__

constexpr int WARPGROUP = 128;

template <int N> struct Index {
    static constexpr int value = N;
};

template <int COUNT, int... I> struct Counting : Counting<COUNT - 1, COUNT - 1, I...> {};
template <int... I> struct Counting<0, I...> {
    template <int FIRST, typename Body> static INLINE void from(Body &body) { (body(Index<FIRST + I>()), ...); }
};

// An unrolled loop whose index is a constant expression.
template <int END, int FIRST = 0, typename Body> INLINE void unrolled(Body body) {
    Counting<END - FIRST>::template from<FIRST>(body);
}

// The shuffle tells the compiler that a warp agrees, so descriptors stay in uniform registers.
INLINE int this_warp() { return __shfl_sync(0xffffffff, threadIdx.x / 32, 0); }

template <int COUNT> INLINE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(COUNT)); }
template <int COUNT> INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(COUNT)); }

INLINE void meet(int name, int threads) { asm volatile("bar.sync %0, %1;" : : "r"(name), "r"(threads) : "memory"); }
INLINE void pass(int name, int threads) { asm volatile("bar.arrive %0, %1;" : : "r"(name), "r"(threads) : "memory"); }

// Lets the copy engine see what this thread has written to shared memory.
INLINE void publish() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

struct Barrier {
    unsigned at;

    INLINE void init(int count) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(at), "r"(count) : "memory");
    }

    INLINE void arrive(bool wanted) const {
        asm volatile(IF_WANTED("%1", "mbarrier.arrive.shared::cta.b64 _, [%0]") : : "r"(at), "r"(int(wanted)) : "memory");
    }

    INLINE void expect(int bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(at), "r"(bytes) : "memory");
    }

    INLINE void wait(unsigned parity) const {
        asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
                     : : "r"(at), "r"(parity) : "memory");
    }
};

// One thread's place in a ring of stages. Each has a barrier for "full" and one for "empty".
template <int COUNT, int BYTES> struct Ring {
    static constexpr int BARRIER_BYTES = 16 * COUNT;
    unsigned stages, barriers;
    unsigned slot = 0, lap = 0;

    INLINE unsigned stage() const { return stages + slot * BYTES; }
    INLINE Barrier full() const { return {barriers + 16 * slot}; }
    INLINE Barrier empty() const { return {barriers + 16 * slot + 8}; }

    INLINE void init(int readers) const {
        for (int i = threadIdx.x; i < 2 * COUNT; i += THREADS) Barrier{barriers + 8 * i}.init(i % 2 ? readers : 1);
    }

    INLINE void claim(int bytes) const {
        empty().wait(lap ^ 1);
        full().expect(bytes);
    }

    INLINE void await() const { full().wait(lap); }

    INLINE void advance() {
        if (++slot == COUNT) slot = 0, lap ^= 1;
    }

    INLINE void skip(unsigned count) {
        lap ^= (slot + count) / COUNT & 1;
        slot = (slot + count) % COUNT;
    }
};

struct alignas(64) TensorMap {
    unsigned char opaque[128];

    // What lies outside the tensor is read as zero, and is not written.
    INLINE void load(unsigned to, Barrier barrier, int a, int b, int c, int d, int e) const {
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];"
                     : : "r"(to), "l"(this), "r"(barrier.at), "r"(a), "r"(b), "r"(c), "r"(d), "r"(e) : "memory");
    }

    INLINE void store(unsigned from, int a, int b, int c, int d, int e) const {
        asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];"
                     : : "r"(from), "l"(this), "r"(a), "r"(b), "r"(c), "r"(d), "r"(e) : "memory");
    }
};

INLINE void end_stores() { asm volatile("cp.async.bulk.commit_group;" : : : "memory"); }

template <int PENDING> INLINE void wait_until_stores_have_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" : : "n"(PENDING) : "memory");
}

// Where the copy engine puts a byte of a box whose rows have ROW bytes. This follows the address
// alone, so a window may start at any row.
template <int ROW> INLINE unsigned swizzled(unsigned at) { return at ^ (at >> 3 & (ROW - 16)); }

// Four 8x8 matrices of 16-bit elements. Each lane names one row.
template <bool TURNED = false> INLINE void load_matrices(unsigned (&to)[4], unsigned row) {
    if constexpr (TURNED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}

INLINE void store_matrices(unsigned row, const unsigned (&from)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 : : "r"(row), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) : "memory");
}

INLINE unsigned load_word(unsigned at) {
    unsigned word;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(at) : "memory");
    return word;
}

INLINE unsigned narrow_pair(float lower, float upper) {
#ifdef BFLOAT16
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(upper), "f"(lower));
    return pair;
#else
    return floats_to_halves(lower, upper);
#endif
}

// The second factor of a product: rows of ROW bytes in shared memory, in groups of eight that lie
// GROUP_STEP apart. If its rows run along the result's columns, more of those lie SLAB_STEP on.
template <int ROW, int GROUP_STEP, int SLAB_STEP = 16> struct Matrix {
    unsigned lower;

    INLINE explicit Matrix(unsigned at) : lower(at >> 4 & 0x3fff | SLAB_STEP / 16 << 16) {}

    INLINE unsigned long long from(int offset) const {
        constexpr unsigned long long SWIZZLE = ROW == 128 ? 1 : ROW == 64 ? 2 : 3;
        return (SWIZZLE << 30 | GROUP_STEP / 16) << 32 | (lower + offset / 16);
    }
};

// A warpgroup's 64 rows of COLUMNS sums. A thread has two rows, eight apart, and two of every
// eight columns: sum i lies in row `i / 2 % 2` and in column `i / 4 * 8 + i % 2` of its own.
struct Sums {
    float d[COLUMNS / 2];

    // The compiler cannot see that products run in the background, so it must not move reads.
    INLINE void pin() {
#pragma unroll
        for (float &each : d) asm volatile("" : "+f"(each) : : "memory");
    }

    INLINE void clear() {
#pragma unroll
        for (float &each : d) each = 0;
        pin();
    }

    // WGMMA and WGMMA_SUMS spell out the registers.
    INLINE void add(const unsigned (&a)[4], unsigned long long b) {
        asm volatile(WGMMA : WGMMA_SUMS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
    }
};

template <int PENDING> INLINE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(PENDING) : "memory");
}

// Runs STEPS steps, again and again. Each loads a fragment of the first factor into registers, a
// little ahead, and then starts products with it. The last PENDING steps' may still be running.
//
// Steps go BATCH at a time, through the registers of RING batches.
template <int STEPS, int MOST_PENDING = STEPS> struct Pipeline {
    static constexpr int BATCHES = STEPS / BATCH, AHEAD = RING > 4 ? 2 : RING > 2 ? 1 : 0;
    static constexpr int ROOM = (RING - AHEAD - 1) * BATCH, PENDING = ROOM < MOST_PENDING ? ROOM : MOST_PENDING;
    unsigned fragments[RING * BATCH][4];

    template <typename Load, typename Before, typename Multiply, typename After>
    INLINE void run(Load load, Before before, Multiply multiply, After after) {
        unrolled<BATCHES, -AHEAD>([&](auto batch) {
            constexpr int NOW = batch.value * BATCH, NEXT = NOW + AHEAD * BATCH;
            if constexpr (NEXT < STEPS)
                unrolled<NEXT + BATCH, NEXT>([&](auto step) { load(step, fragments[step.value % (RING * BATCH)]); });
            if constexpr (NOW >= 0) {
                before(Index<NOW>());
                asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
                unrolled<NOW + BATCH, NOW>([&](auto step) { multiply(step, fragments[step.value % (RING * BATCH)]); });
                asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
                wait_for_products<PENDING / BATCH>();
                after(Index<NOW + BATCH - 1>());
            }
        });
        if constexpr (BATCHES % RING) wait_for_products<0>();
    }
};
