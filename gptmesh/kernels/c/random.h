// The hash of mesh/random.py, bit for bit. A state takes in one coordinate after another.
#pragma once

#include <math.h>

#include "call.h"

INLINE uint32_t mix(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x7FEB352DU;
    x = (x ^ (x >> 15)) * 0x846CA68BU;
    return x ^ (x >> 16);
}

INLINE Bits mix_lanes(Bits x) {
    x = (x ^ (x >> 16)) * 0x7FEB352DU;
    x = (x ^ (x >> 15)) * 0x846CA68BU;
    return x ^ (x >> 16);
}

#define GOLDEN_RATIO 0x9E3779B9U

INLINE uint32_t hashed(int32_t coordinate) { return mix((uint32_t)coordinate + GOLDEN_RATIO); }
INLINE uint32_t absorb(uint32_t state, int32_t coordinate) {
    return mix(state + hashed(coordinate));
}

typedef struct {
    int32_t threshold; // An element is dropped if its 24 random bits are below this.
    float kept;        // What the others are multiplied by.
    uint32_t state;
} Dropout;

// From the setting `rate` and, unless that is zero, the input `key`.
INLINE Dropout read_dropout(Call *call) {
    double rate = setting(call, "rate");
    REQUIRE(call, rate >= 0 && rate < 1, "rate is not in [0, 1)");
    Dropout dropout = {(int32_t)ceilf((float)rate * 0x1p24F), (float)(1 / (1 - rate)), 0};
    if (rate > 0) {
        dropout.state = mix(*(uint32_t *)input_of_size(call, "key", INT32, 1).data);
    }
    return dropout;
}

// The factors for states to which the hash of their last coordinate has been added.
INLINE Vector dropout_mask(Dropout dropout, Bits sums) {
    return choose((Integers)(mix_lanes(sums) >> 8) < dropout.threshold, splat(0),
                  splat(dropout.kept));
}
