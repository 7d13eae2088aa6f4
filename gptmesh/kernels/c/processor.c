// What this processor can run.
#include <stdatomic.h>

#include "integers.h"

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

// The float32 lanes of the widest vectors that both the processor and the system support. Only the
// portable build is asked.
EXPORTED int gptmesh_widest_lanes(void) {
    enum { SAVES_256_BITS = 0x06, SAVES_512_BITS = 0xE6 };
    uint32_t eax = 0;
    uint32_t ebx = 0;
    uint32_t ecx = 0;
    uint32_t edx = 0;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !has_all(ecx, bit_OSXSAVE | bit_FMA) ||
        !__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) {
        return 4;
    }
    uint32_t saved = 0;
    __asm__("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));
    if (!has_all(saved, SAVES_256_BITS) || !has_all(ebx, bit_AVX2)) {
        return 4;
    }
    const uint32_t avx512 = bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
    return has_all(saved, SAVES_512_BITS) && has_all(ebx, avx512) ? 16 : 8;
}

static atomic_int found = -1; // Asking for VNNI takes microseconds in a virtual machine.

// So that one processor can check the loops both with and without it.
EXPORTED void gptmesh_allow_vnni(bool is_allowed) { found = is_allowed ? -1 : 0; }

bool has_vnni(void) {
    enum { AVX512_VNNI = 1 << 11, AVX_VNNI = 1 << 4 };
    if (found < 0) {
        uint32_t eax = 0;
        uint32_t ebx = 0;
        uint32_t ecx = 0;
        uint32_t edx = 0;
        __get_cpuid_count(7, LANES == 16 ? 0 : 1, &eax, &ebx, &ecx, &edx);
        found = LANES == 16 ? has_all(ecx, AVX512_VNNI) : has_all(eax, AVX_VNNI);
    }
    return found;
}
#else
bool has_vnni(void) { return false; }
EXPORTED int gptmesh_widest_lanes(void) { return 4; }
#endif
