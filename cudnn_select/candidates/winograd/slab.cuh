// Where a thread's tile lies, and how it reads the input. slabs.py has the numbers.

#include "tiles.cuh"

struct Axis {
    Divisor cells;  // of this slab: tiles, or pixels on an axis that is left as it is
    int row_step;   // between neighbouring cells, in a plane
    int origin;     // the slab's first output
    int lead, size, out_size, taps;
};

struct Slab {
    Wide plane;  // elements
    Axis axes[3];
    Divisor lanes, chunks;  // a cell's channels are shared by the threads of a block, and by blocks
    int cells, sample_step, first_sample, samples;
    int channels, filters;
};

// The axis whose taps join the channels in a product is counted FIRST, so that they lie in one row.
struct Cell {
    int lane, place, block;  // `place` is among the cells of its `block`
    int channel, sample, row, first[3];
    bool exists;

    __device__ Cell(const Slab &s, int channels) : place(threadIdx.x), block(blockIdx.x) {
        lane = s.lanes.pop(place);
        channel = (s.chunks.pop(block) * s.lanes.value + lane) * VECTOR;
        int rest = block * s.lanes.quotient(blockDim.x) + place;
        exists = rest < s.cells && channel < channels;
        sample = s.first_sample + blockIdx.y, row = blockIdx.y * s.sample_step;
        const auto pop = [&](int d, int outputs) {
            const int own = s.axes[d].cells.pop(rest);
            row += own * s.axes[d].row_step, first[d] = s.axes[d].origin + own * outputs;
        };
        pop(FIRST, FIRST == 0 ? MZ : FIRST == 1 ? MY : MX);
        if (FIRST != 2) pop(2, MX);
        if (FIRST != 1) pop(1, MY);
        if (FIRST != 0) pop(0, MZ);
    }
};

// Of the input. Its coordinates count from the start of the padding.
struct Pixel {
    const T *channels;
    int sample, index;
    bool held, is_own;  // if it is held but not our own, it is of the history

    __device__ Pixel(const Operands &o, const Slab &s, int sample, int z, int y, int x) : sample(sample) {
#ifdef PITCH
        const int pitch = PITCH;
#else
        const int pitch = s.channels;
#endif
        const int depth = s.axes[0].size, height = s.axes[1].size, width = s.axes[2].size;
        z -= s.axes[0].lead, y -= s.axes[1].lead, x -= s.axes[2].lead;
        if (BORDER != ZEROS) z = within(z, depth), y = within(y, height), x = within(x, width);
        held = (sample < s.samples) & inside(z + HISTORY, depth + HISTORY) & inside(y, height) & inside(x, width);
        is_own = held & (!HISTORY | z >= 0);
        index = ((sample * depth + z) * height + y) * width + x;
        channels = o.in + Wide(index) * pitch;
#if HISTORY
        if (z < 0) channels = o.history + Wide(((sample * HISTORY + z + HISTORY) * height + y) * width + x) * s.channels;
#endif
    }

    template <int N> __device__ Pack<N> load(int channel) const { return load_if<N>(held, channels + channel); }

    // What the load ops make of its values. They leave the padding and the history alone.
    template <int N> __device__ Pack<N> loaded(const Operands &o, const Slab &s, Pack<N> pack, int channel) const {
#ifdef LOAD_OPS
        const int pixel = is_own ? index : 0, plane = min(sample, s.samples - 1) * s.channels + channel;
        float values[N];
#pragma unroll
        for (int e = 0; e < N; ++e)
            values[e] = with_load_ops(o, pack[e], channel + e, Wide(pixel) * s.channels + channel + e, plane + e, pixel);
        const Pack<N> changed = narrow(values);
#pragma unroll
        for (int w = 0; w < Pack<N>::WORDS; ++w) pack.words[w] = is_own & bool(o.activate) ? changed.words[w] : pack.words[w];
#endif
        return pack;
    }
};

// The workspace starts, after any statistics, with a row of these for each sample: a factor that
// undoes both scales for each filter, and then the sample's own scale.
__device__ inline Wide factors_of(const Slab &s, int sample) { return Wide(sample) * (s.filters + 4); }
