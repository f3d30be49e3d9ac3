// The channel of each element in turn, of a tensor that is [outer, channels, inner].

#include "element.cuh"

struct Channels {
    Wide count, inner;
    Divisor channels;
    Divisor inner32;  // valid if the tensor has fewer than 2^31 elements
    int small;

    __device__ auto from(Wide index) const {
        Wide place;
        int channel;
        if (small) {
            int rest = index;
            place = inner32.pop(rest), channel = channels.remainder(rest);
        } else {
            place = index % inner, channel = index / inner % channels.value;
        }
        return [=](int) mutable {
            const int now = channel;
            if (++place == inner) {
                place = 0;
                if (++channel == channels.value) channel = 0;
            }
            return now;
        };
    }
};
