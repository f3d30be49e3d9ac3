// Weights of a folded or flipped problem, and the gradient of the original ones. On each axis
//
//     inner[(i, k), (a, c), R] = w[k, c, r]  where  r * dilation = R * cell + a - i * stride - shift

#include "element.cuh"

struct WeightAxis {
    Digit tap;    // R, from a position in the inner weights; r, from one in w
    Digit block;  // i, from an inner output channel
    Digit place;  // a, from an inner input channel
    Divisor dilation;
    int stride, shift, kernel;
    int tap_stride;  // in the tensor that is read
};

struct Weights {
    WeightAxis axis[3];
    Digit group, row, column;  // from a position in the tensor that is written
    Digit k, c;                // from an inner channel
    int rows_used, columns_used;
    int group_stride, row_stride, column_stride;  // in the tensor that is read
    int mirrored, count, lane_bits;
};

KERNEL fold_weights(Operands o, Weights s) {
    const int index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= s.count) return;
    const int row = s.row.of(index), column = s.column.of(index);
    bool held = row < s.rows_used && column < s.columns_used;
    int offset = s.group.of(index) * s.group_stride + s.k.of(row) * s.row_stride
        + s.c.of(column) * s.column_stride;
#pragma unroll
    for (const WeightAxis &x : s.axis) {
        int r = x.tap.of(index) * x.place.extent.value + x.place.of(column)
            - x.block.of(row) * x.stride - x.shift;
        held &= r >= 0;
        held &= x.dilation.pop(r) == 0;
        held &= r < x.kernel;
        offset += (s.mirrored ? x.kernel - 1 - r : r) * x.tap_stride;
    }
    o.out[index] = held ? o.in[offset] : T(0);
}

// Each weight appears once for every output in a block. Up to 32 threads share that sum.
// With WIDE the inner gradient is unrounded.
KERNEL unfold_weights(Operands o, Weights s) {
    const int lanes = 1 << s.lane_bits, lane = threadIdx.x & (lanes - 1);
    const int wanted = blockIdx.x * (THREADS >> s.lane_bits) + (threadIdx.x >> s.lane_bits);
    const int index = min(wanted, s.count - 1);
    const int start = s.group.of(index) * s.group_stride
        + s.row.of(index) * s.k.stride.value * s.row_stride
        + s.column.of(index) * s.c.stride.value * s.column_stride;
    int reach[3], outputs = 1;
#pragma unroll
    for (int d = 0; d < 3; ++d) {
        const WeightAxis &x = s.axis[d];
        const int r = x.tap.of(index);
        reach[d] = (s.mirrored ? x.kernel - 1 - r : r) * x.dilation.value + x.shift;
        outputs *= x.block.extent.value;
    }
    Real sum = 0;
    for (int output = lane; output < outputs; output += lanes) {
        int rest = output, offset = start;
#pragma unroll
        for (int d = 2; d >= 0; --d) {
            const WeightAxis &x = s.axis[d];
            const int i = x.block.extent.pop(rest);
            int tap = reach[d] + i * x.stride;
            const int a = x.place.extent.pop(tap);
            offset += tap * x.tap_stride + i * x.block.stride.value * s.row_stride
                + a * x.place.stride.value * s.column_stride;
        }
        sum += WIDE ? ((const Real *)o.in)[offset] : widen(o.in[offset]);
    }
    for (int distance = lanes / 2; distance; distance /= 2)
        sum += __shfl_xor_sync(0xffffffff, sum, distance);
    if (lane == 0 && wanted < s.count) o.out[index] = Blend(o)(sum, o.out + index, 0);
}
