// Folding and unfolding where both tensors have runs of neighbouring elements in common.
//
// The tensor that is written is seen as a matrix. A thread keeps one column, VECTOR elements wide,
// and walks down the rows, so the index arithmetic is done once a column and once a row.

#include "cells.cuh"

constexpr int BATCH = VECTOR * sizeof(T) >= 16 ? 4 : 8;  // loads in flight

struct Walk {
    int rows, columns;
    Divisor lanes;   // threads across a block
    Divisor strips;  // blocks across the matrix
    int down;        // threads down a block
    int block_rows;  // at most THREADS
};

struct Place {
    int first_row, rows, row, column;
    bool active;

    __device__ explicit Place(const Walk &walk) {
        int block = blockIdx.x;
        row = threadIdx.x;
        column = walk.strips.pop(block) * walk.lanes.value + walk.lanes.pop(row);
        first_row = block * walk.block_rows;
        rows = min(walk.block_rows, walk.rows - first_row);
        active = row < walk.down && column < walk.columns;
        column *= VECTOR;
    }
};

struct Packing {
    Cells cells;
    Walk walk;
};

// Rows are (n, u0, u1) and columns (u2, group, j).
KERNEL pack(Operands o, Packing p) {
    __shared__ int4 table[THREADS];
    const Cells &s = p.cells;
    const Place at(p.walk);
    if (threadIdx.x < at.rows) {
        int n = at.first_row + threadIdx.x;
        const int i1 = corner(s.axis[1], s.axis[1].count.pop(n));
        const int i0 = corner(s.axis[0], s.axis[0].count.pop(n));
        const int offset = n * s.batch_stride + i0 * s.axis[0].stride + i1 * s.axis[1].stride;
        table[threadIdx.x] = make_int4(offset, i0, i1, 0);
    }
    int u2 = at.column;
    const int j = s.width.pop(u2);
    int4 column = locate_channel(s, s.groups.pop(u2), j);
    const int i2 = corner(s.axis[2], u2);
    column.x += i2 * s.axis[2].stride;
    if (!inside(i2 + column.w, s.axis[2].size.value)) column.y = NOWHERE;
    __syncthreads();
    if (!at.active) return;

    const int pitch = p.walk.columns * VECTOR, down = p.walk.down;
    const T *in = o.in + column.x;
    T *out = o.out + (at.first_row * pitch + at.column);
    for (int first = at.row; first < at.rows; first += BATCH * down) {
        Pack<VECTOR> values[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const int4 row = table[min(first + i * down, at.rows - 1)];
            const bool held = inside(row.y + column.y, s.axis[0].size.value)
                & inside(row.z + column.z, s.axis[1].size.value);
            values[i] = load_if<VECTOR>(held, in + row.x);
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
            store_if(first + i * down < at.rows, out + (first + i * down) * pitch, values[i]);
    }
}

struct Unpacking {
    Cells cells;
    Walk walk;
    Divisor outer, inner;  // channels stored before and after the space axes; one of them is 1
    int cell_stride[3], batch_stride, channel_stride;  // of the folded tensor
};

// The folded offset of a plain coordinate, or a negative number if no cell holds it.
__device__ inline int along(const Unpacking &p, int index, int coordinate) {
    const Axis &axis = p.cells.axis[index];
    int cell = coordinate + axis.lead;
    const int place = axis.step.pop(cell);
    const bool held = place < axis.place.extent.value && cell < axis.count.value;
    return held ? cell * p.cell_stride[index] + place * axis.place.stride.value : -1;
}

__device__ inline int across(const Unpacking &p, int channel) {
    const int c = p.cells.channels.pop(channel);
    return channel * p.cells.width.value + c * p.channel_stride;
}

// Rows are (n, outer channel, i0, i1) and columns (i2, inner channel).
KERNEL unpack(Operands o, Unpacking p) {
    __shared__ int2 table[THREADS];
    const Cells &s = p.cells;
    const Place at(p.walk);
    if (threadIdx.x < at.rows) {
        int n = at.first_row + threadIdx.x;
        const int o1 = along(p, 1, s.axis[1].size.pop(n)), o0 = along(p, 0, s.axis[0].size.pop(n));
        const int channel = p.outer.pop(n);
        const int offset = n * p.batch_stride + across(p, channel) + o0 + o1;
        table[threadIdx.x] = make_int2((o0 | o1) < 0 ? -1 : offset, channel);
    }
    int i2 = at.column;
    const int channel = p.inner.pop(i2), o2 = along(p, 2, i2);
    const int column = o2 < 0 ? -1 : o2 + across(p, channel);
    __syncthreads();
    if (!at.active) return;

    const Blend blend(o);
    const int pitch = p.walk.columns * VECTOR, down = p.walk.down;
    T *out = o.out + (at.first_row * pitch + at.column);
    for (int first = at.row; first < at.rows; first += BATCH * down) {
        Pack<VECTOR> values[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const int row = table[min(first + i * down, at.rows - 1)].x;
            values[i] = load_if<VECTOR>((row | column) >= 0, o.in + column + row);
        }
        if (blend.needed()) {
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                const int row = first + i * down;
                if (row >= at.rows) break;
                values[i] = blend(values[i], out + row * pitch, [&](int e) {
                    return table[row].y + p.inner.remainder(channel + e);
                });
            }
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
            store_if(first + i * down < at.rows, out + (first + i * down) * pitch, values[i]);
    }
}
