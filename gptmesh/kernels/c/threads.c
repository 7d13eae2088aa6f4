// Each thread that calls a kernel leads a team of helpers of its own, so devices share nothing.
#include "threads.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#include "vector.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

enum { MOST_THREADS = 256, SPINS_BETWEEN_YIELDS = 64 };
// A sleeping thread is slow to wake, so helpers spin through the pause between two tokens or steps.
static const double SPIN_SECONDS = 1e-3;

typedef enum { IDLE, OFFERED, WORKING, DISMISSED } State;
typedef struct Team Team;

typedef struct {
    _Alignas(CACHE_LINE) _Atomic State state;
    atomic_bool asleep;
    // Its share of the tasks. Other members take from it when theirs are done.
    _Atomic int64_t next_task;
    int64_t end_task;
    float *scratch;
    int64_t scratch_bytes;
    Team *team;
    pthread_t thread;
    pthread_cond_t wake;
} Member;

struct Team {
    Task task;
    const void *job;
    _Atomic int n_working;
    int n_members;
    fenv_t arithmetic; // The leader's, since flushing denormals to zero changes results.
    _Atomic Errand errand;
    void *errand_state;
    pthread_mutex_t lock;
    Member members[MOST_THREADS]; // The first is the leader.
};

static pthread_key_t team_key;
static pthread_once_t team_key_once = PTHREAD_ONCE_INIT;

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

// Spins briefly, and then lets any other thread have the core. True if the state is another now.
static bool leaves_state(Member *member, State state) {
    for (int spin = 0; spin < SPINS_BETWEEN_YIELDS; spin++) {
        if (member->state != state) {
            return true;
        }
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb"); // On most cores `yield` takes no time at all.
#endif
    }
    sched_yield();
    return false;
}

static void work(Member *self) {
    Team *team = self->team;
    for (int turn = 0; turn < team->n_working; turn++) {
        Member *owner = &team->members[(self - team->members + turn) % team->n_working];
        for (int64_t index = owner->next_task++; index < owner->end_task;
             index = owner->next_task++) {
            team->task(team->job, index, self->scratch);
        }
    }
}

static void run_errand(Member *self) {
    Team *team = self->team;
    const Errand errand = team->errand;
    const int member = (int)(self - team->members);
    const int size = (int)larger(team->n_working, member + 1);
    for (int64_t turn = 0;
         errand && self->state == IDLE && errand(team->errand_state, member, size, turn); turn++) {
    }
}

static void wait_for_offer(Member *self) {
    run_errand(self);
    for (double start = now(); now() - start < SPIN_SECONDS;) {
        if (leaves_state(self, IDLE)) {
            return;
        }
    }
    pthread_mutex_lock(&self->team->lock);
    self->asleep = true;
    while (self->state == IDLE) {
        pthread_cond_wait(&self->wake, &self->team->lock);
    }
    self->asleep = false;
    pthread_mutex_unlock(&self->team->lock);
}

static void *help(void *member) {
    Member *self = member;
    while (self->state != DISMISSED) {
        wait_for_offer(self);
        State expected = OFFERED;
        if (atomic_compare_exchange_strong(&self->state, &expected, WORKING)) {
            fesetenv(&self->team->arithmetic);
            work(self);
            self->state = IDLE;
        }
    }
    return NULL;
}

static void tell(Member *helper, State state) {
    helper->state = state;
    if (helper->asleep) {
        pthread_mutex_lock(&helper->team->lock);
        pthread_cond_signal(&helper->wake);
        pthread_mutex_unlock(&helper->team->lock);
    }
}

static void disband(void *ended) {
    Team *team = ended;
    for (int index = 0; index < team->n_members; index++) {
        Member *member = &team->members[index];
        if (index > 0) {
            tell(member, DISMISSED);
            pthread_join(member->thread, NULL);
            pthread_cond_destroy(&member->wake);
        }
        free(member->scratch);
    }
    pthread_mutex_destroy(&team->lock);
    free(team->errand_state);
    free(team);
}

static void make_team_key(void) { pthread_key_create(&team_key, disband); }

static Team *own_team(void) {
    pthread_once(&team_key_once, make_team_key);
    Team *team = pthread_getspecific(team_key);
    if (team) {
        return team;
    }
    team = aligned_alloc(CACHE_LINE, sizeof(Team));
    if (team) {
        memset(team, 0, sizeof(Team));
        pthread_mutex_init(&team->lock, NULL);
        team->members[team->n_members++].team = team;
        pthread_setspecific(team_key, team);
    }
    return team;
}

void *give_errand(Errand errand, int64_t state_bytes) {
    Team *team = own_team();
    if (team && !team->errand) {
        team->errand_state = calloc(1, state_bytes);
        team->errand = team->errand_state ? errand : NULL;
    }
    return team ? team->errand_state : NULL;
}

// If the system refuses a thread, the others do its share.
static void recruit(Team *team, int size) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); // Signals are for Python's threads.
    while (team->n_members < size) {
        Member *helper = &team->members[team->n_members];
        helper->team = team;
        pthread_cond_init(&helper->wake, NULL);
        if (pthread_create(&helper->thread, NULL, help, helper) != 0) {
            pthread_cond_destroy(&helper->wake);
            break;
        }
        team->n_members++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static bool provide_scratch(Member *member, int64_t bytes) {
    if (bytes > member->scratch_bytes) {
        // On a huge page, a block that is as large as the cache also fits in it.
        int64_t size = round_up(bytes, HUGE_PAGE);
        free(member->scratch);
        member->scratch = aligned_alloc(HUGE_PAGE, size);
        member->scratch_bytes = member->scratch ? size : 0;
        if (!member->scratch) {
            return false;
        }
#if defined(MADV_HUGEPAGE)
        madvise(member->scratch, size, MADV_HUGEPAGE);
#endif
    }
#if defined(__SANITIZE_ADDRESS__)
    ASAN_POISON_MEMORY_REGION(member->scratch, member->scratch_bytes);
    ASAN_UNPOISON_MEMORY_REGION(member->scratch, bytes);
#endif
    return true;
}

bool run_on_threads(int threads, Task task, const void *job, int64_t count,
                    int64_t scratch_floats) {
    Team *team = own_team();
    if (!team) {
        return false;
    }
    int wanted = (int)larger(1, smaller(smaller(threads, count), MOST_THREADS));
    if (wanted > team->n_members) {
        recruit(team, wanted);
    }
    int size = (int)smaller(wanted, team->n_members);
    team->task = task;
    team->job = job;
    team->n_working = size;
    for (int index = 0; index < size; index++) {
        Member *member = &team->members[index];
        member->next_task = count * index / size;
        member->end_task = count * (index + 1) / size;
        if (!provide_scratch(member, scratch_floats * (int64_t)sizeof(float))) {
            return false;
        }
    }
    if (size > 1) {
        fegetenv(&team->arithmetic);
    }
    for (int index = 1; index < size; index++) {
        tell(&team->members[index], OFFERED);
    }
    work(&team->members[0]);
    for (int index = 1; index < size; index++) {
        // A helper that has not begun is not waited for: it may have no core to run on.
        State expected = OFFERED;
        if (!atomic_compare_exchange_strong(&team->members[index].state, &expected, IDLE)) {
            while (!leaves_state(&team->members[index], WORKING)) {
            }
        }
    }
    return true;
}
