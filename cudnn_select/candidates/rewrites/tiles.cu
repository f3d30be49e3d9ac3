// Folding and unfolding of a channels-first tensor, which transposes it through shared memory.
//
// A block takes a tile of the folded matrix: rows are cells, columns are (group, j). On the plain
// side neighbouring threads take neighbouring pixels; on the folded side, neighbouring vectors.
// PIXELS says that the cells are just the pixels of one group, which spares the bounds checks.

#include "cells.cuh"

constexpr int BATCH = 8;  // loads in flight

// Rows of the tile in shared memory are aligned only to words, so vectors move a word at a time.
__device__ inline Pack<VECTOR> load_shared(const T *from) {
    if (VECTOR == 1) return load<VECTOR>(from);
    Pack<VECTOR> pack;
#pragma unroll
    for (int w = 0; w < pack.WORDS; ++w) pack.words[w] = ((const unsigned *)from)[w];
    return pack;
}

__device__ inline void store_shared(T *to, Pack<VECTOR> pack) {
    if (VECTOR == 1) return store(to, pack);
#pragma unroll
    for (int w = 0; w < pack.WORDS; ++w) ((unsigned *)to)[w] = pack.words[w];
}

struct Tiling {
    Cells cells;
    Divisor cover[3];  // cells walked on each axis; unfolding also walks those that do not exist
    int rows, columns;
    Divisor strips;   // tiles across the matrix
    Divisor vectors;  // across a tile
    int row_bits;     // a tile has 1 << row_bits rows
    int lane_bits;    // on the plain side, 1 << lane_bits neighbouring threads share a cell
    int pitch;        // of the tile in shared memory: an odd number of words, against bank conflicts
};

struct Tile {
    const Tiling &p;
    int4 *columns;
    int *row_starts;  // in the folded tensor; negative if there is no such row
    T *data;
    int first_column, width;
    int channels;                  // with PIXELS: how many of the columns this thread has
    int row, column, column_step;  // this thread's part of the plain side
    int4 origin;                   // its cell's plain offset and coordinates

    __device__ Tile(const Tiling &p, unsigned char *shared) : p(p) {
        const Cells &s = p.cells;
        const int height = 1 << p.row_bits, most = p.vectors.value * VECTOR, t = threadIdx.x;
        columns = (int4 *)shared;
        row_starts = (int *)(columns + most);
        data = (T *)(row_starts + height);
        int block = blockIdx.x;
        first_column = p.strips.pop(block) * most;
        width = min(most, p.columns - first_column);
        if (!PIXELS && t < width) {
            int group = first_column + t;
            const int j = s.width.pop(group);
            columns[t] = locate_channel(s, group, j);
        }
        const int lanes = 1 << p.lane_bits;
        row = t >> p.lane_bits & (height - 1);
        column = (t & (lanes - 1)) + (t >> (p.lane_bits + p.row_bits) << p.lane_bits);
        column_step = THREADS >> p.row_bits;

        int n = block * height + row;
        const bool walked = n < p.rows;
        const int u2 = p.cover[2].pop(n), u1 = p.cover[1].pop(n), u0 = p.cover[0].pop(n);
        const Axis &x0 = s.axis[0], &x1 = s.axis[1], &x2 = s.axis[2];
        const int i0 = corner(x0, u0), i1 = corner(x1, u1), i2 = corner(x2, u2);
        origin = make_int4(n * s.batch_stride + i0 * x0.stride + i1 * x1.stride + i2 * x2.stride,
                           i0, walked ? i1 : NOWHERE, i2);
        channels = walked ? min(width, s.used - first_column) : 0;
        if (column == 0) {
            const bool exists =
                walked && u0 < x0.count.value && u1 < x1.count.value && u2 < x2.count.value;
            const int cell = ((n * x0.count.value + u0) * x1.count.value + u1) * x2.count.value + u2;
            row_starts[row] = exists ? cell * p.columns + first_column : -1;
        }
        __syncthreads();
    }

    // The plain offset of this thread's element in a column, or -1 if it is outside the tensor.
    __device__ int plain(int j) const {
        if (PIXELS) return j < channels ? origin.x + (first_column + j) * p.cells.channel_stride : -1;
        const int4 c = columns[min(j, width - 1)];
        const Axis *axis = p.cells.axis;
        const bool held = (j < width) & inside(origin.y + c.y, axis[0].size.value)
            & inside(origin.z + c.z, axis[1].size.value) & inside(origin.w + c.w, axis[2].size.value);
        return held ? origin.x + c.x : -1;
    }

    __device__ int vector_count() const { return p.vectors.value << p.row_bits; }
    __device__ T *at(int m, int j) const { return data + m * p.pitch + j; }
};

KERNEL pack(Operands o, Tiling p) {
    DYNAMIC_SHARED(shared);
    const Tile tile(p, shared);
    for (int first = tile.column; first < tile.width; first += BATCH * tile.column_step) {
        Pack<1> values[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const int offset = tile.plain(first + i * tile.column_step);
            values[i] = load_if<1>(offset >= 0, o.in + offset);
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const int j = first + i * tile.column_step;
            if (j < tile.width) store(tile.at(tile.row, j), values[i]);
        }
    }
    __syncthreads();

    const Blend blend(o);  // used only by a plain transposition, where a column is a channel
    for (int index = threadIdx.x; index < tile.vector_count(); index += THREADS) {
        int m = index;
        const int j = p.vectors.pop(m) * VECTOR;
        if (j >= tile.width || tile.row_starts[m] < 0) continue;
        T *out = o.out + (tile.row_starts[m] + j);
        Pack<VECTOR> values = load_shared(tile.at(m, j));
        if (blend.needed())
            values = blend(values, out, [&](int e) { return tile.first_column + j + e; });
        store(out, values);
    }
}

KERNEL unpack(Operands o, Tiling p) {
    DYNAMIC_SHARED(shared);
    const Tile tile(p, shared);
    for (int first = threadIdx.x; first < tile.vector_count(); first += 4 * THREADS) {
        Pack<VECTOR> values[4];
        int places[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            int m = first + i * THREADS;
            const bool mine = m < tile.vector_count();
            const int j = p.vectors.pop(m) * VECTOR;
            places[i] = mine ? m * p.pitch + j : -1;
            const int start = tile.row_starts[mine ? m : 0];
            values[i] = load_if<VECTOR>(mine & (j < tile.width) & (start >= 0), o.in + (start + j));
        }
#pragma unroll
        for (int i = 0; i < 4; ++i)
            if (places[i] >= 0) store_shared(tile.data + places[i], values[i]);
    }
    __syncthreads();

    const Blend blend(o);
    if (!blend.needed()) {
#pragma unroll 4
        for (int j = tile.column; j < tile.width; j += tile.column_step) {
            const int offset = tile.plain(j);
            store_if(offset >= 0, o.out + offset, load<1>(tile.at(tile.row, j)));
        }
        return;
    }
    for (int j = tile.column; j < tile.width; j += tile.column_step) {
        const int offset = tile.plain(j);
        if (offset < 0) continue;
        int group = tile.first_column + j;
        const int c = p.cells.channel.of(p.cells.width.pop(group));
        o.out[offset] = blend(widen(*tile.at(tile.row, j)), o.out + offset,
                              group * p.cells.channels.value + c);
    }
}
