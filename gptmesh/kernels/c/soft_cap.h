// A smooth bound on attention's scores or on logits: cap * tanh(x / cap).
#pragma once

#include <float.h>

#include "call.h"

// Zero means that there is no cap.
INLINE float read_cap(Call *call, const char *name) {
    const double cap = setting(call, name);
    REQUIRE(call, cap == 0 || (cap >= FLT_MIN && cap <= FLT_MAX),
            "%s is %g, neither 0 nor a positive float32", name, cap);
    return (float)cap;
}

INLINE float read_soft_cap(Call *call) { return read_cap(call, "soft_cap"); }

// Near zero it is Cephes's polynomial, since the other form would cancel there.
INLINE Vector hyperbolic_tangent(Vector x) {
    const Vector square = x * x;
    Vector series = square * -5.70498872745e-3F + 2.06390887954e-2F;
    series = series * square - 5.37397155531e-2F;
    series = series * square + 1.33314422036e-1F;
    series = series * square - 3.33332819422e-1F;
    return choose(square < 0.39F, series * square * x + x, 1 - 2 / (exponential(2 * x) + 1));
}

INLINE Vector soft_capped(Vector x, float cap) { return hyperbolic_tangent(x * (1 / cap)) * cap; }

// The derivative of `soft_capped`, from its result. It is zero for HIDDEN.
INLINE Vector soft_cap_slope(Vector capped, float cap) {
    const Vector share = at_least(capped * (1 / cap), splat(-1));
    return 1 - share * share;
}
