/* A small thread pool. OpenMP is not an option: Apple's compiler lacks it, and a second runtime beside
 * torch's aborts the process.
 *
 * Each thread owns a contiguous share of a job, so that it reads weights as one stream, and steals from the
 * far end of the others' shares. A job never waits for a thread that is asleep or has lost its core, only for
 * tasks already begun. Idle threads spin just long enough to bridge the gaps within a step, then sleep. */
#include "paceline.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

enum { SPIN_NANOSECONDS = 250000, SPINS_PER_CHECK = 64, STACK_BYTES = 1 << 20 };

/* The tasks left in a share, as end << 32 | next. */
static struct {
    _Alignas(128) _Atomic uint64_t range;
} shares[MAX_THREADS];

static pthread_t workers[MAX_THREADS];
static size_t threads = 1;
/* Read only after claiming a task, and unchanged until every task is done. */
static task current_work;
static const void *current_job;
static _Alignas(128) atomic_size_t unfinished;
static _Alignas(128) atomic_uint generation;
static atomic_uint sleepers;
static atomic_bool stopping;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static bool claim(size_t share, bool own, size_t *index) {
    uint64_t range = atomic_load(&shares[share].range);
    for (;;) {
        uint32_t next = (uint32_t)range, end = (uint32_t)(range >> 32);
        if (next >= end) return false;
        if (atomic_compare_exchange_weak(&shares[share].range, &range, own ? range + 1 : range - (1ULL << 32))) {
            *index = own ? next : end - 1;
            return true;
        }
    }
}

static void drain(size_t self) {
    size_t done = 0, index;
    for (size_t offset = 0; offset < threads; offset++)
        for (; claim((self + offset) % threads, offset == 0, &index); done++) current_work(current_job, index, self);
    if (done) atomic_fetch_sub(&unfinished, done);
}

static void await_generation_after(unsigned seen) {
    for (int64_t give_up = nanoseconds() + SPIN_NANOSECONDS; nanoseconds() < give_up; sched_yield())
        for (int spin = 0; spin < SPINS_PER_CHECK; spin++, relax())
            if (atomic_load(&generation) != seen) return;
    pthread_mutex_lock(&lock);
    atomic_fetch_add(&sleepers, 1);
    while (atomic_load(&generation) == seen) pthread_cond_wait(&wake, &lock);
    atomic_fetch_sub(&sleepers, 1);
    pthread_mutex_unlock(&lock);
}

static void *serve(void *self) {
    pthread_mutex_lock(&lock); /* held by set_threads until `threads` is final */
    pthread_mutex_unlock(&lock);
    for (;;) {
        unsigned seen = atomic_load(&generation);
        if (atomic_load(&stopping)) return NULL;
        drain((size_t)self);
        await_generation_after(seen);
    }
}

static void announce(void) {
    atomic_fetch_add(&generation, 1);
    if (atomic_load(&sleepers)) {
        pthread_mutex_lock(&lock);
        pthread_cond_broadcast(&wake);
        pthread_mutex_unlock(&lock);
    }
}

size_t set_threads(size_t count) {
    atomic_store(&stopping, true);
    announce();
    for (size_t i = 1; i < threads; i++) pthread_join(workers[i], NULL);
    atomic_store(&stopping, false);

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_mutex_lock(&lock);
    for (threads = 1; threads < smaller(count, MAX_THREADS); threads++)
        if (pthread_create(&workers[threads], &attributes, serve, (void *)threads)) break;
    pthread_mutex_unlock(&lock);
    pthread_attr_destroy(&attributes);
    return threads;
}

size_t thread_count(void) { return threads; }

void parallel_for(task work, const void *job, size_t count) {
    if (threads == 1 || count <= 1) {
        for (size_t i = 0; i < count; i++) work(job, i, 0);
        return;
    }
    current_work = work;
    current_job = job;
    atomic_store(&unfinished, count);
    for (size_t i = 0; i < threads; i++)
        atomic_store(&shares[i].range,
                     (uint64_t)ceil_div(count * (i + 1), threads) << 32 | ceil_div(count * i, threads));
    announce();
    drain(0);
    for (unsigned spin = 1; atomic_load(&unfinished); spin++, relax())
        if (spin % SPINS_PER_CHECK == 0) sched_yield();
}
