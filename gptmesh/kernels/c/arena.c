// First fit, in a few large regions. A region's pages cost nothing until they are first used.
#include "arena.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "vector.h"

enum { SMALLEST_REGION = 32 << 20, MOST_REGIONS = 128 };

typedef struct {
    char *start;
    int64_t bytes;
} Span;

typedef struct {
    Span mapped;
    Span *gaps; // By address.
    int64_t n_gaps, n_blocks, capacity;
} Region;

struct Arena {
    Arena *next_idle;
    int n_regions;
    int64_t bytes, bytes_in_use;
    Region regions[MOST_REGIONS];
};

// Any of TensorFlow's threads may run a step, so arenas belong to none of them.
static Arena *idle;
static pthread_mutex_t idle_lock = PTHREAD_MUTEX_INITIALIZER;

static _Atomic int64_t most_in_use;

// The most bytes that any one arena has had in use since this was last asked.
EXPORTED int64_t gptmesh_arena_peak(void) { return atomic_exchange(&most_in_use, 0); }

static void free_arena(Arena *arena) {
    for (int index = 0; index < arena->n_regions; index++) {
        munmap(arena->regions[index].mapped.start, arena->regions[index].mapped.bytes);
        free(arena->regions[index].gaps);
    }
    free(arena);
}

static Arena *take_idle(void) {
    pthread_mutex_lock(&idle_lock);
    Arena *arena = idle;
    idle = arena ? arena->next_idle : NULL;
    pthread_mutex_unlock(&idle_lock);
    return arena;
}

Arena *borrow_arena(void) {
    Arena *arena = take_idle();
    return arena ? arena : calloc(1, sizeof(Arena));
}

void return_arena(Arena *arena) {
    pthread_mutex_lock(&idle_lock);
    arena->next_idle = idle;
    idle = arena;
    pthread_mutex_unlock(&idle_lock);
}

void free_idle_arenas(void) {
    for (Arena *arena = take_idle(); arena; arena = take_idle()) {
        free_arena(arena);
    }
}

#if defined(__SANITIZE_ADDRESS__)
// The sanitizer knows where a block ends only if it made that block.
void *take_block(Arena *arena, int64_t bytes) {
    (void)arena;
    void *block = NULL;
    return posix_memalign(&block, CACHE_LINE, bytes) == 0 ? block : NULL;
}

void return_block(Arena *arena, void *block, int64_t bytes) {
    (void)arena, (void)bytes;
    free(block);
}
#else
static Region *add_region(Arena *arena, int64_t bytes) {
    bytes = larger(bytes, larger(SMALLEST_REGION, arena->bytes / 4)) + HUGE_PAGE;
    Span *gaps = arena->n_regions < MOST_REGIONS ? malloc(sizeof(Span)) : NULL;
    char *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || !gaps) {
        free(gaps);
        if (start != MAP_FAILED) {
            munmap(start, bytes);
        }
        return NULL;
    }
#if defined(MADV_HUGEPAGE)
    madvise(start, bytes, MADV_HUGEPAGE);
#endif
    const int64_t unaligned = (int64_t)(-(uintptr_t)start % HUGE_PAGE);
    gaps[0] = (Span){start + unaligned, bytes - unaligned};
    arena->bytes += bytes;
    arena->regions[arena->n_regions] = (Region){{start, bytes}, gaps, .n_gaps = 1, .capacity = 1};
    return &arena->regions[arena->n_regions++];
}

static void remove_gap(Region *region, Span *gap) {
    memmove(gap, gap + 1, (region->gaps + --region->n_gaps - gap) * sizeof(Span));
}

// There is always room to list a gap on each side of each block, so returning one cannot fail.
static void *take_from(Arena *arena, Region *region, int64_t index, int64_t bytes) {
    if (region->n_blocks + 2 > region->capacity) {
        Span *gaps = realloc(region->gaps, 2 * region->capacity * sizeof(Span));
        if (!gaps) {
            return NULL;
        }
        region->gaps = gaps;
        region->capacity *= 2;
    }
    Span *gap = region->gaps + index;
    char *block = gap->start;
    *gap = (Span){block + bytes, gap->bytes - bytes};
    if (gap->bytes == 0) {
        remove_gap(region, gap);
    }
    region->n_blocks++;
    arena->bytes_in_use += bytes;
    if (arena->bytes_in_use > most_in_use) {
        most_in_use = arena->bytes_in_use;
    }
    return block;
}

void *take_block(Arena *arena, int64_t bytes) {
    bytes = round_up(bytes, CACHE_LINE);
    for (Region *region = arena->regions; region < arena->regions + arena->n_regions; region++) {
        for (int64_t index = 0; index < region->n_gaps; index++) {
            if (region->gaps[index].bytes >= bytes) {
                return take_from(arena, region, index, bytes);
            }
        }
    }
    Region *region = add_region(arena, bytes);
    return region ? take_from(arena, region, 0, bytes) : NULL;
}

void return_block(Arena *arena, void *block, int64_t bytes) {
    Region *region = arena->regions;
    while ((uintptr_t)block - (uintptr_t)region->mapped.start >= (uintptr_t)region->mapped.bytes) {
        region++;
    }
    Span *gap = region->gaps;
    while (gap < region->gaps + region->n_gaps && gap->start < (char *)block) {
        gap++;
    }
    memmove(gap + 1, gap, (region->gaps + region->n_gaps++ - gap) * sizeof(Span));
    *gap = (Span){block, round_up(bytes, CACHE_LINE)};
    if (gap + 1 < region->gaps + region->n_gaps && gap->start + gap->bytes == gap[1].start) {
        gap->bytes += gap[1].bytes;
        remove_gap(region, gap + 1);
    }
    if (gap > region->gaps && gap[-1].start + gap[-1].bytes == gap->start) {
        gap[-1].bytes += gap->bytes;
        remove_gap(region, gap);
    }
    region->n_blocks--;
    arena->bytes_in_use -= round_up(bytes, CACHE_LINE);
}
#endif
