// The filter gradient: channels by pixels, times pixels by the elements of their words.
//
// SIDES warps share the words of the same pixels, and the others take other pixels. Each block
// writes one row of float32 partial sums.

#include "window.cuh"

constexpr int OWN_CHANNELS = CHANNELS / 8, OWN_WORDS = ceil_div(WORDS, 8 * SIDES), TEAMS = WARPS / SIDES;
constexpr int HALVES = THIN == 1 && PADDED == 2 ? 1 : PER_WORD;  // of a word that can hold anything
constexpr int COLUMNS = OWN_WORDS * HALVES;
constexpr int TEAM_PIXELS = PIXELS / TEAMS;  // in batches of 16, of which a lane holds 4

__device__ inline int channel_of(int g, unsigned v) { return blockIdx.y * CHANNELS + (v / VECTOR * 8 + g) * VECTOR + v % VECTOR; }
__device__ constexpr int pixel_of(int t, int i) { return LAST ? t + 4 * i : 4 * t + i; }

__device__ inline unsigned halves(unsigned first, unsigned second, int which) {
    return __byte_perm(first, second, which ? 0x7632 : 0x5410);
}

typedef float Sums[OWN_CHANNELS / 2][COLUMNS][4];
typedef int Offsets[OWN_WORDS];

// One product's worth of pixels: `left` has their channels, and their words start at `window`.
__device__ inline void add_products(Sums &sums, const unsigned (&left)[OWN_CHANNELS / 2][4], const unsigned *window, const Offsets &offsets) {
#pragma unroll
    for (int j = 0; j < OWN_WORDS; ++j) {
        unsigned words[2 * PER_WORD];
#pragma unroll
        for (int i = 0; i < 2 * PER_WORD; ++i) words[i] = window[offsets[j] + start_of(pixel_of(0, i))];
#pragma unroll
        for (int half = 0; half < HALVES; ++half) {
            unsigned right[] = {words[0], words[1]};
            if constexpr (PER_WORD == 2) right[0] = halves(words[0], words[1], half), right[1] = halves(words[2], words[3], half);
#pragma unroll
            for (int m = 0; m < OWN_CHANNELS / 2; ++m) multiply_add(sums[m][j * HALVES + half], left[m], right);
        }
    }
}

#if STAGED
#include "outer_staged.cuh"
#else
#include "outer_direct.cuh"
#endif

KERNEL outer(Operands o, Sizes s) {
    DYNAMIC_SHARED(bytes);
    const T *thin = SWAPPED ? o.other : o.in, *broad = SWAPPED ? o.in : o.other;
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int first = warp / SIDES * TEAM_PIXELS + pixel_of(t, 0);
    Offsets offsets;
#pragma unroll
    for (int j = 0; j < OWN_WORDS; ++j) offsets[j] = start_of(first) + Term((warp % SIDES * OWN_WORDS + j) * 8 + g, 0).offset;

    Sums sums = {};
    accumulate(sums, thin, broad, s, bytes, first, offsets);

    // The teams' sums are added in a fixed order, 16 channels at a time.
    constexpr int EACH = COLUMNS * 4 * 32;
    float *const staged = (float *)bytes, *const partial = (float *)o.out + Wide(blockIdx.x) * (BROAD * TAPS * THIN);
#pragma unroll
    for (int m = 0; m < OWN_CHANNELS / 2; ++m) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < COLUMNS * 4; ++i) staged[warp * EACH + i * 32 + threadIdx.x % 32] = sums[m][i / 4][i % 4];
        __syncthreads();
#pragma unroll 1
        for (unsigned i = threadIdx.x; i < SIDES * EACH; i += THREADS) {
            float total = 0;
#pragma unroll
            for (int team = 0; team < TEAMS; ++team) total += staged[team * SIDES * EACH + i];
            const unsigned column = i / 128, part = i / 32 % 4;
            const Term term(column / HALVES * 8 + i % 4 * 2 + part % 2, column % HALVES);
            const int k = channel_of(i % 32 / 4, 2 * m + part / 2);
            if (term.exists && k < BROAD) partial[weight_at(k, term.tap, term.channel)] = total;
        }
    }
}
