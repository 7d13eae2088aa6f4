// Decoding one row is bound by memory, which would rest during each small kernel and between two
// tokens. So helpers that wait fetch the weights that came next the last time. These are only
// hints: fetching an address that is no longer in use does nothing.
#include <stdatomic.h>

#include "matmul.h"

enum { REMEMBERED = 1024, BYTES_PER_TURN = 2048, MOST_BYTES = 16 << 20 };

typedef struct {
    struct {
        const char *_Atomic start;
        _Atomic int64_t stream_bytes;
    } reads[REMEMBERED];
    _Atomic uint64_t last_time; // When the newest read's matrix was read before, or else `count`.
    _Atomic uint64_t count;
} History;

// Each of a matrix's streams is shared out among the members in order.
static bool fetch_some(const void *untyped, int member, int n_members, int64_t turn) {
    const History *own = untyped;
    int64_t at = turn * BYTES_PER_TURN;
    if (at * ROW_STREAMS * (n_members - 1) >= MOST_BYTES) {
        return false;
    }
    for (uint64_t read = own->last_time + 1; read < own->count; read++) {
        const int64_t bytes = own->reads[read % REMEMBERED].stream_bytes;
        if (at < bytes / n_members) {
            const char *first =
                own->reads[read % REMEMBERED].start + bytes * member / n_members + at;
            for (int64_t line = 0; line < BYTES_PER_TURN; line += CACHE_LINE) {
                UNROLLED for (int64_t stream = 0; stream < ROW_STREAMS; stream++) {
                    prefetch_far(first + stream * bytes + line);
                }
            }
            return true;
        }
        at -= bytes / n_members;
    }
    return false;
}

void look_beyond(const char *start, int64_t stream_bytes) {
    History *history = give_errand(fetch_some, sizeof(History));
    if (!history) {
        return;
    }
    const uint64_t count = history->count;
    const uint64_t oldest = count < REMEMBERED ? 0 : count - REMEMBERED + 1;
    uint64_t found = history->last_time + 1;
    if (found >= count || history->reads[found % REMEMBERED].start != start) {
        found = count;
        for (uint64_t read = oldest; read < count; read++) {
            found = history->reads[read % REMEMBERED].start == start ? read : found;
        }
    }
    history->reads[count % REMEMBERED].start = start;
    history->reads[count % REMEMBERED].stream_bytes = stream_bytes;
    history->last_time = found;
    history->count = count + 1;
}

void stop_looking_ahead(void) {
    History *history = give_errand(fetch_some, sizeof(History));
    if (history) {
        history->last_time = history->count;
    }
}
