// The epilogue as a step of its own, on a tensor of any size that is [outer, channels, inner].

#include "element.cuh"

struct Channels {
    Wide count, inner;
    Divisor channels;
    Divisor inner32;  // valid if the tensor has fewer than 2^31 elements
    int small;
};

// It may work in place.
KERNEL finish(Operands o, Channels s) {
    const Wide index = (Wide(blockIdx.x) * THREADS + threadIdx.x) * VECTOR;
    if (index >= s.count) return;
    const Pack<VECTOR> values = load<VECTOR>(o.in + index);
    Wide place;
    int channel;
    if (s.small) {
        int rest = index;
        place = s.inner32.pop(rest), channel = s.channels.remainder(rest);
    } else {
        place = index % s.inner, channel = index / s.inner % s.channels.value;
    }
    store(o.out + index, Blend(o)(values, o.out + index, [&](int) {
        const int now = channel;
        if (++place == s.inner) {
            place = 0;
            if (++channel == s.channels.value) channel = 0;
        }
        return now;
    }));
}

struct Repeats {
    int count, period, words;  // of 16 bits in an element
};

// A bias, once for each pixel of a block.
KERNEL repeat(Operands o, Repeats s) {
    const int i = blockIdx.x * THREADS + threadIdx.x;
    if (i < s.count * s.words)
        ((unsigned short *)o.out)[i] = ((const unsigned short *)o.in)[i % (s.period * s.words)];
}
