// Between complex tensors and a real problem, channels last, with twice the channels on each side.
// A complex weight becomes the block [[re, -im], [im, re]].

#include "element.cuh"

struct Tensor {
    int count;
    Divisor channels, pixels;
    int channels_last, sign;  // of the weights' imaginary parts

    // Of the i-th element in the tensor's own order: its place with channels last, and its channel.
    __device__ int moved(int i, int &channel, int &outer) const {
        if (channels_last) channel = channels.pop(i);
        const int pixel = pixels.pop(i);
        if (!channels_last) channel = channels.pop(i);
        outer = i;
        return pixel * channels.value + channel;
    }

    __device__ int inner() const { return channels.value * pixels.value; }
};

#define FOR_THIS(i) const int i = blockIdx.x * THREADS + threadIdx.x; if (i < t.count)

KERNEL interleave(Operands o, Tensor t) {
    FOR_THIS(i) {
        int rest = i;
        const int channel = t.channels.pop(rest), pixel = t.pixels.pop(rest);
        store(o.out + 2 * i, load<2>(o.in + 2 * (rest * t.inner() + channel * t.pixels.value + pixel)));
    }
}

KERNEL separate(Operands o, Tensor t) {
    FOR_THIS(i) {
        int channel, sample;
        const int place = t.moved(i, channel, sample);
        const Pack<2> value = load<2>(o.in + 2 * (sample * t.inner() + place));
        store(o.out + 2 * i, Blend(o)(value, o.out + 2 * i, [&](int part) { return 2 * channel + part; }));
    }
}

KERNEL to_blocks(Operands o, Tensor t) {
    FOR_THIS(i) {
        int channel, filter;
        const int place = t.moved(i, channel, filter);
        const Real re = o.in[2 * i], im = t.sign * o.in[2 * i + 1], upper[] = {re, -im}, lower[] = {im, re};
        store(o.out + 2 * (2 * filter * t.inner() + place), narrow(upper));
        store(o.out + 2 * ((2 * filter + 1) * t.inner() + place), narrow(lower));
    }
}

KERNEL from_blocks(Operands o, Tensor t) {
    FOR_THIS(i) {
        int channel, filter;
        const int place = t.moved(i, channel, filter);
        const T *upper = o.in + 2 * (2 * filter * t.inner() + place), *lower = upper + 2 * t.inner();
        Real values[] = {upper[0] + lower[1], t.sign * (lower[0] - upper[1])};
        Blend(o).mix(values, {0, 0}, o.out + 2 * i);
        store(o.out + 2 * i, narrow(values));
    }
}
