// Keeps the GPU busy for a while, so that the host can queue work behind it.

#include "element.cuh"

struct Wait {
    Wide nanoseconds;
};

__device__ inline Wide now() {
    Wide time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

KERNEL spin(Operands, Wait wait) {
    const Wide start = now();
    while (now() - start < wait.nanoseconds) {}
}
