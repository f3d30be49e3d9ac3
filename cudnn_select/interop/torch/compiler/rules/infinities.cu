// Writes NaN where a transposed convolution multiplied an Inf by a weight that is marked as mixed.
// A flag says which pixels of x have an Inf, so on other data a block reads a few bytes and ends.

#include "element.cuh"

struct Geometry {
    Wide y_strides[5], x_strides[5], w_strides[5], flag_strides[5];
    Wide y_size[3], x_size[3], taps[3], stride[3], crop[3], dilation[3];
    Wide pixels, groups, inputs, outputs;  // the last two are the channels of a group
};

// The indices of a pixel of x, or of a tap, with what is left over as the first.
struct Place {
    Wide at[5] = {};

    __device__ Place(Wide number, const Wide *size) {
        for (int d = 2; d >= 0; --d) at[2 + d] = number % size[d], number /= size[d];
        at[0] = number;
    }

    __device__ Wide offset(const Wide *strides, int from = 0) const {
        Wide sum = 0;
        for (int d = from; d < 5; ++d) sum += at[d] * strides[d];
        return sum;
    }
};

__device__ inline void restore(const Operands &o, const Geometry &g, const Place &pixel, const Place &tap) {
    const Wide channel = tap.at[0], first = channel / g.outputs * g.inputs;
    T *y = o.out + pixel.at[0] * g.y_strides[0] + channel * g.y_strides[1];
    for (int d = 0; d < 3; ++d) {
        const Wide at = pixel.at[2 + d] * g.stride[d] + tap.at[2 + d] * g.dilation[d] - g.crop[d];
        if (at < 0 || at >= g.y_size[d]) return;
        y += at * g.y_strides[2 + d];
    }
    const Real value = widen(*y);
    if (value != value) return;
    const T *x = o.in + pixel.offset(g.x_strides);
    const bool *mixed = (const bool *)o.other + channel % g.outputs * g.w_strides[1] + tap.offset(g.w_strides, 2);
    for (Wide c = first; c < first + g.inputs; ++c) {
        const Real zero_or_nan = widen(x[c * g.x_strides[1]]) * 0;
        if (zero_or_nan != 0 && mixed[c * g.w_strides[0]]) {
            *y = narrow(zero_or_nan);
            return;
        }
    }
}

KERNEL restore_nans(Operands o, Geometry g) {
    const Wide first = Wide(blockIdx.x) * PIXELS;
    const auto is_flagged = [&](Wide number) {
        return number < g.pixels && ((const bool *)o.sums)[Place(number, g.x_size).offset(g.flag_strides)];
    };
    if (!__syncthreads_or(threadIdx.x < PIXELS && is_flagged(first + threadIdx.x))) return;
    const Wide weights = g.groups * g.outputs * g.taps[0] * g.taps[1] * g.taps[2];
    for (Wide number = first; number < first + PIXELS; ++number) {
        if (!is_flagged(number)) continue;
        const Place pixel(number, g.x_size);
        for (Wide i = threadIdx.x; i < weights; i += THREADS) restore(o, g, pixel, Place(i, g.taps));
    }
}
