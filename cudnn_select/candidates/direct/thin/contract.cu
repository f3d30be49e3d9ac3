// Writes the thin tensor from the broad one, which goes straight from memory to registers.
//
// A warp walks down a strip of PIXELS broad pixels. It multiplies each row by each row of the
// kernel: pixels by channels, times channels by (tap across, thin channel). The products gather in
// a ring of thin rows. A row that is complete passes through shared memory, to add its taps across.

#include "thin.cuh"

constexpr int SPAN_H = (TAPS_H - 1) * DILATION_H + 1, RING = SPAN_H > STRIDE_H ? SPAN_H : STRIDE_H;
constexpr int HALO_H = (SPAN_H - 1) / STRIDE_H, HALO_W = (TAPS_W - 1) * DILATION_W / STRIDE_W;
constexpr int WIDTH = (PIXELS - HALO_W) * STRIDE_W;  // thin pixels that a strip completes
constexpr int DOWN = PIXELS / 16, ACROSS = ceil_div(TAPS_W * THIN, 8);
constexpr int RUN = 4 * PER_WORD;  // channels that a lane holds of a chunk
constexpr int CHUNKS = ceil_div(BROAD, 4 * RUN), PITCH = PIXELS + 4;

struct Shared {
    uint4 weights[TAPS_D][CHUNKS][TAPS_H][ACROSS][32];
    float row[WARPS][8 * ACROSS][PITCH];
};

typedef float Sums[DOWN][ACROSS][4];

__device__ inline void prepare(const T *w, Shared &shared) {
    const int lane = threadIdx.x % 32;
#pragma unroll 2
    for (unsigned i = threadIdx.x / 32; i < TAPS_D * CHUNKS * TAPS_H * ACROSS; i += WARPS) {
        const unsigned column = i % ACROSS * 8 + lane / 4, row = i / ACROSS % TAPS_H, rest = i / ACROSS / TAPS_H;
        const int k = (rest % CHUNKS * 4 + lane % 4) * RUN, tap = (rest / CHUNKS * TAPS_H + row) * TAPS_W + column / THIN;
        const Pack<RUN> run = load_run<RUN, 1>(w + weight_at(k, tap, column % THIN), W_BROAD, column < TAPS_W * THIN ? BROAD - k : 0);
        ((uint4 *)shared.weights)[i * 32 + lane] = {rounded(run.words[0]), rounded(run.words[1]), rounded(run.words[2]), rounded(run.words[3])};
    }
    __syncthreads();
}

__device__ inline void add_row(Sums (&ring)[RING], const T *broad, const Sizes &s, const Shared &shared, int n, Point p, int depth) {
    const int lane = threadIdx.x % 32, plane = LAST ? 1 : s.broad.d * s.broad.h * s.broad.w, w = p.w + lane / 4;
    const T *from = broad + element_at<BROAD>(s.broad, n, lane % 4 * RUN, {p.d, p.h, w});
#pragma unroll 1
    for (int chunk = 0; chunk < CHUNKS; chunk += AT_ONCE, from += AT_ONCE * 4 * RUN * plane) {
        Pack<RUN> runs[AT_ONCE][2 * DOWN];
#pragma unroll
        for (int j = 0; j < 2 * DOWN; ++j)
#pragma unroll
            for (int c = 0; c < AT_ONCE; ++c) {
                const int count = BROAD % (4 * RUN) ? BROAD - ((chunk + c) * 4 + lane % 4) * RUN : RUN;
                const T *at = from + (c * 4 * RUN * plane + 8 * j * (LAST ? BROAD : 1));
                runs[c][j] = load_run<RUN, VECTOR>(at, plane, inside(w + 8 * j, s.broad.w) ? count : 0);
            }
#pragma unroll
        for (int c = 0; c < AT_ONCE; ++c) {
            unsigned left[DOWN][2][4];
#pragma unroll
            for (int i = 0; i < 8 * DOWN; ++i) left[i / 8][i / 4 % 2][i % 4] = rounded(runs[c][i / 8 * 2 + i % 2].words[i % 8 / 2]);
#pragma unroll
            for (int r = 0; r < TAPS_H; ++r)
#pragma unroll
                for (int a = 0; a < ACROSS; ++a) {
                    const uint4 all = shared.weights[depth][chunk + c][r][a][lane];
                    const unsigned right[] = {all.x, all.y, all.z, all.w};
#pragma unroll
                    for (int i = 0; i < 2 * DOWN; ++i) multiply_add(ring[r * DILATION_H][i % DOWN][a], left[i % DOWN][i / DOWN], right + i / DOWN * 2);
                }
        }
    }
}

__device__ inline void finish_row(const Sums &sums, const Operands &o, const Sizes &s, Shared &shared, int n, Point p) {
    const int lane = threadIdx.x % 32;
    float (&row)[8 * ACROSS][PITCH] = shared.row[threadIdx.x / 32];
    __syncwarp();
#pragma unroll
    for (int a = 0; a < ACROSS; ++a)
#pragma unroll
        for (int i = 0; i < 4 * DOWN; ++i) row[8 * a + lane % 4 * 2 + i % 2][i / 2 * 8 + lane / 4] = sums[i / 4][a][i % 4];
    __syncwarp();
    const Blend blend(o);
    T *const first = o.out + element_at<THIN>(s.thin, n, 0, p);
    const int plane = s.thin.d * s.thin.h * s.thin.w;
#pragma unroll 4
    for (int start = 0; start < WIDTH * THIN; start += 32) {
        const unsigned e = min(start + lane, WIDTH * THIN - 1), c = LAST ? e % THIN : e / WIDTH, w = LAST ? e / THIN : e % WIDTH;
        float total[] = {0};
        // Without dilation, every STRIDE_W-th tap meets this pixel. With it, each has to be asked.
        constexpr int SKIP = DILATION_W == 1 ? STRIDE_W : 1;
#pragma unroll
        for (int i = 0; i < ceil_div(TAPS_W, SKIP); ++i) {
            const unsigned tap = i * SKIP + w % SKIP;
            const unsigned at = SKIP > 1 ? (w / SKIP + HALO_W + 1 - i) * SKIP : w + (HALO_W + 1) * STRIDE_W - tap * DILATION_W;
            if (tap < TAPS_W && at % STRIDE_W == 0) total[0] += row[tap * THIN + c][at / STRIDE_W - 1];  // `at` is a stride too far, to stay positive
        }
        const bool wanted = (start + lane < WIDTH * THIN) & inside(p.w + w, s.thin.w);
        write(blend, wanted, first + int(LAST ? e : c * plane + w), total, {blend.shift(c)});
    }
}

KERNEL contract(Operands o, Sizes s) {
    DYNAMIC_SHARED(bytes);
    Shared &shared = *(Shared *)bytes;
    prepare(o.other, shared);
#pragma unroll 1
    for (int index = blockIdx.x * WARPS + threadIdx.x / 32; index < s.tiles; index += gridDim.x * WARPS) {
        int n = index;
        const int d = s.deep.pop(n);  // first, so that the warps of a block find each other's rows in L1
        const int w = s.across.pop(n) * (PIXELS - HALO_W) + s.pad.w / STRIDE_W;
        const int top = s.down.pop(n) * s.rows + s.pad.h / STRIDE_H;
        const int end = min(top + s.rows, ceil_div(s.thin.h + s.pad.h, STRIDE_H));
        Sums ring[RING] = {};
#pragma unroll 1
        for (int h = top - HALO_H; h < end; ++h) {
#pragma unroll 1
            for (int depth = 0; depth < TAPS_D; ++depth) {
                const int reach = d + s.pad.d - depth * DILATION_D;
                if (reach % STRIDE_D || !inside(reach / STRIDE_D, s.broad.d)) continue;
                if (inside(h, s.broad.h)) add_row(ring, o.in, s, shared, n, {reach / STRIDE_D, h, w - HALO_W}, depth);
            }
#pragma unroll
            for (int r = 0; r < STRIDE_H; ++r) {
                const Point p = {d, h * STRIDE_H + r - s.pad.h, w * STRIDE_W - s.pad.w};
                if (h >= top && inside(p.h, s.thin.h)) finish_row(ring[r], o, s, shared, n, p);
            }
#pragma unroll
            for (int r = 0; r < RING; ++r)
#pragma unroll
                for (int i = 0; i < DOWN * ACROSS * 4; ++i)
                    ring[r][i / 4 / ACROSS][i / 4 % ACROSS][i % 4] = r + STRIDE_H < RING ? ring[(r + STRIDE_H) % RING][i / 4 / ACROSS][i / 4 % ACROSS][i % 4] : 0;
        }
    }
}
