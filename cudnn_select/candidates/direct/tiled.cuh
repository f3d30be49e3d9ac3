// Depthwise convolution, tiled in registers. Neighbouring threads share their loads through L1.
//
// The space axes are u, which a thread unrolls, and v, which it loops over. Channels-last tensors
// have u along a row, with neighbouring threads on neighbouring vectors of channels.
// Channels-first tensors have u down a column, with neighbouring threads along the row. A
// channels-first sequence is WRAPPED into rows, so that it too has an axis to unroll.
//
// Macros: TAPS_U, TAPS_V, STRIDE_U, STRIDE_V, TILE_U, TILE_V, VECTOR, CHANNELS_LAST, WRAPPED.

#include "element.cuh"

struct Image {
    int size_u, size_v;
    int stride_u, stride_v, stride_c, stride_n;

    __device__ int at(int n, int c, int u, int v) const {
        return n * stride_n + c * stride_c + u * stride_u + v * stride_v;
    }
};

struct Depthwise {
    Image in, out;     // for the filter gradient: x and dy
    int in_u, in_v;    // where the first tile starts reading
    int out_u, out_v;  // and writing
    int first_tap, tap_u, tap_v;  // offsets within one channel's weights
    Divisor tiles_u, tiles_v;
    Divisor channels;    // of `out`
    Divisor multiplier;  // channels of y for each of x
    Divisor lanes;       // threads across the channels
    Divisor strips;      // blocks across the channels
    int down;            // threads on different tiles
    int tiles, block_tiles;
};

constexpr int TAPS = TAPS_U * TAPS_V;

// This thread's first channel and its share of the tiles.
struct Share {
    int lane, row, part, channel, first, end;
    bool active;

    __device__ explicit Share(const Depthwise &s) {
        row = threadIdx.x, part = blockIdx.x;
        lane = s.lanes.pop(row);
        channel = (s.strips.pop(part) * s.lanes.value + lane) * VECTOR;
        active = row < s.down && channel < s.channels.value;
        first = part * s.block_tiles + row;
        end = active ? min(s.tiles, (part + 1) * s.block_tiles) : 0;
    }
};

// Which of the N places of a line, from u onwards, lie in an image. Lines differ only in v.
template <int N> struct Line {
    const Image &image;
    int u;
    unsigned masks[(N + 31) / 32];

    __device__ Line(const Image &image, int u) : image(image), u(u) {
#pragma unroll
        for (int word = 0; word < (N + 31) / 32; ++word)
            masks[word] = below(image.size_u - u - 32 * word) & ~below(-u - 32 * word);
    }

    __device__ static unsigned below(int bit) { return bit >= 32 ? ~0u : (1u << max(bit, 0)) - 1; }

    __device__ bool holds(int j, int v) const {
        if (WRAPPED) return inside((u + j) * image.stride_u + v, image.size_v);
        return (inside(v, image.size_v) ? masks[j / 32] : 0) & 1u << j % 32;
    }

    template <typename Element> __device__ Element *at(Element *start, int j) const {
        return (Element *)((char *)start + Wide(image.stride_u) * int(j * sizeof(T)));
    }

    __device__ void load(Pack<VECTOR> (&values)[N], const T *start, int v) const {
#pragma unroll
        for (int j = 0; j < N; ++j) values[j] = load_if<VECTOR>(holds(j, v), at(start, j));
    }
};
