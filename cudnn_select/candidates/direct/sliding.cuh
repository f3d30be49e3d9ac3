// Channels-last depthwise convolution that slides down the image.
//
// A block takes a STRIP of channels and a band of columns. Rows stream through a ring of STAGES in
// shared memory, 16 bytes a copy, with zeros for the padding. A thread holds all taps of VECTOR
// channels in registers and serves COLUMNS pixels of each row, so it converts an input only once.
// CHANNELS is compiled in, which turns nearly every address into a constant offset.
//
// Other macros: TAPS_H, TAPS_W, STRIDE_H, STRIDE_W, MIRRORED, BACKWARD.

#include "element.cuh"

struct Plane {
    int height, width;
    int row, column;  // where the first step of the first band lies

    __device__ Wide at(int n, int r, int c) const {
        return ((Wide(n) * height + r) * width + c) * CHANNELS;
    }
};

struct Sliding {
    Plane in, out;  // for the filter gradient: x and dy
    Divisor strips, bands, segments;
    int first, end, segment;  // steps
};

constexpr int TAPS = TAPS_H * TAPS_W, LANES = STRIP / VECTOR, ACROSS = THREADS / LANES;
constexpr int CHUNK = 16 / sizeof(T), CHUNKS = STRIP / CHUNK;

// A step reads IN_ROWS rows and completes OUT_ROWS; an output is under way for DEPTH steps.
constexpr int IN_ROWS = BACKWARD ? 1 : STRIDE_H, OUT_ROWS = BACKWARD ? STRIDE_H : 1;
constexpr int DEPTH = (TAPS_H - 1) / STRIDE_H + 1;

// How many pixels of a row one thread reads, and how far those of its neighbour lie.
constexpr int REACH =
    BACKWARD ? (TAPS_W - 1) / STRIDE_W + COLUMNS / STRIDE_W : (COLUMNS - 1) * STRIDE_W + TAPS_W;
constexpr int ADVANCE = BACKWARD ? COLUMNS / STRIDE_W : COLUMNS * STRIDE_W;
constexpr int PIXELS = (ACROSS - 1) * ADVANCE + REACH;

struct Place {
    int lane, across, strip, part, band, n, first, end;

    __device__ explicit Place(const Sliding &s) {
        lane = threadIdx.x % LANES * VECTOR, across = threadIdx.x / LANES;
        part = blockIdx.x;
        strip = s.strips.pop(part) * STRIP;
        n = part;
        band = s.bands.pop(n) * ACROSS;
        first = s.first + s.segments.pop(n) * s.segment;
        end = min(s.end, first + s.segment);
    }
};

// Brings a block's COUNT pixels of one row after another into shared memory.
template <int COUNT> struct Feed {
    static constexpr int SIZE = COUNT * STRIP, APART = THREADS / CHUNKS;
    const Plane &plane;
    const T *from;
    int row, column;

    __device__ Feed(const Plane &plane, const T *tensor, const Place &place, int row, int start)
        : plane(plane), row(row), column(start + threadIdx.x / CHUNKS) {
        from = tensor + plane.at(place.n, row, column) + place.strip + threadIdx.x % CHUNKS * CHUNK;
    }

    __device__ void next(T *to) {
        const int width = inside(row, plane.height) ? plane.width : 0;
#pragma unroll
        for (int pixel = 0; pixel < COUNT; pixel += APART)
            if (pixel + APART <= COUNT || threadIdx.x < (COUNT - pixel) * CHUNKS)
                begin_copy(inside(column + pixel, width), from + pixel * CHANNELS,
                           to + pixel * STRIP + threadIdx.x * CHUNK);
        ++row, from += plane.width * CHANNELS;
    }
};

// Calls `fetch` for each step, STAGES - 1 steps before `take` hands out what it brought.
template <int SIZE, typename Fetch> struct Ring {
    T *const stages;
    Fetch fetch;
    int left, stage = STAGES - 1;

    __device__ Ring(T *stages, int steps, Fetch fetch) : stages(stages), fetch(fetch), left(steps) {
#pragma unroll 1
        for (int i = 0; i < STAGES - 1; ++i) refill(i);
    }

    __device__ void refill(int i) {
        if (left-- > 0) fetch(stages + i * SIZE);
        end_copy_group();
    }

    __device__ void wait() const {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
    }

    __device__ const T *take() {
        wait();  // which also shows that every thread has finished with the last stage
        refill(stage);
        stage = stage == STAGES - 1 ? 0 : stage + 1;
        return stages + stage * SIZE;
    }
};

template <int N> __device__ inline void read_pixels(Real (&values)[N][VECTOR], const T *from) {
#pragma unroll
    for (int j = 0; j < N; ++j) {
        const Pack<VECTOR> pack = load<VECTOR>(from + j * STRIP);
#pragma unroll
        for (int e = 0; e < VECTOR; ++e) values[j][e] = pack[e];
    }
}

// Calls `visit` with each index of a [COLUMNS][VECTOR] array.
template <typename Visit> __device__ inline void each_output(Visit visit) {
#pragma unroll
    for (int q = 0; q < COLUMNS; ++q)
#pragma unroll
        for (int e = 0; e < VECTOR; ++e) visit(q, e);
}

__device__ constexpr int stored_tap(int tap) { return MIRRORED ? TAPS - 1 - tap : tap; }
