// A plain tensor, and its folded form: cells of pixels, each stored as one row of channels.
//
//     folded[n, u0, u1, u2, group, j] = plain[n, group, c, u * step + a - lead on each axis]
//
// where j runs over c and the places (a0, a1, a2) in a cell, and is padded to `width`.

#include "element.cuh"

struct Axis {
    Divisor size, step, count;
    Digit place;  // a, from j
    int lead, stride;
};

struct Cells {
    Axis axis[3];
    Digit channel;  // c, from j
    Divisor width, groups, channels;
    int used;  // how much of the width is not padding
    int batch_stride, channel_stride;
};

constexpr int NOWHERE = 1 << 30;  // a coordinate outside every tensor

// The plain offset and the place in the cell of one folded channel.
__device__ inline int4 locate_channel(const Cells &s, int group, int j) {
    const int a0 = s.axis[0].place.of(j), a1 = s.axis[1].place.of(j), a2 = s.axis[2].place.of(j);
    const int offset = (group * s.channels.value + s.channel.of(j)) * s.channel_stride
        + a0 * s.axis[0].stride + a1 * s.axis[1].stride + a2 * s.axis[2].stride;
    return make_int4(offset, j < s.used ? a0 : NOWHERE, a1, a2);
}

__device__ inline int corner(const Axis &axis, int cell) {
    return cell * axis.step.value - axis.lead;
}
