/* A small thread pool.
 *
 * OpenMP would hang in a forked child, is missing from Apple's compiler, and spins for milliseconds
 * against BLAS. Here the caller works too, and never waits for a worker that has not started: when
 * another library holds the cores, the caller simply takes all the tasks.
 */
#ifndef ROWTENSOR_POOL_H
#define ROWTENSOR_POOL_H

#include <dlfcn.h>
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#define MAX_THREADS 256
/* Long enough to bridge the Python code between the kernels of one step. */
#define SPIN_NANOSECONDS 200000

/* `slot` is below the job's thread count, and no two running tasks share one. */
typedef void (*task_fn)(void *context, int64_t task, int slot);

static struct {
    task_fn run;
    void *context;
    int threads;
    fenv_t environment; /* a caller that flushes denormals must get the same bits from every thread */
    struct {
        _Alignas(128) _Atomic int64_t next;
        int64_t end;
    } shares[MAX_THREADS];
} job;

static struct {
    pthread_mutex_t in_use, sleep;
    pthread_cond_t wake;
    int workers;
    _Alignas(128) atomic_uint generation;
    atomic_int open, inside, sleeping;
} pool;

/* Entry points of an OpenMP runtime that another library has loaded. */
static struct {
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
    int (*thread_number)(void);
} openmp;

/* A thread starts on its own share, which keeps its data in its cache from pass to pass, then helps the others. */
static void take_tasks(int slot) {
    for (int i = 0; i < job.threads; i++) {
        int share = (slot + i) % job.threads;
        int64_t task;
        while ((task = atomic_fetch_add(&job.shares[share].next, 1)) < job.shares[share].end)
            job.run(job.context, task, slot);
    }
}

static void help(int slot) {
    if (slot >= job.threads) return;
    fenv_t own;
    fegetenv(&own);
    fesetenv(&job.environment);
    take_tasks(slot);
    fesetenv(&own);
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* Not sched_yield: on a busy core, that would give away a whole time slice. */
static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void await_job(unsigned seen, int spin) {
    for (int64_t end = nanoseconds() + SPIN_NANOSECONDS; spin && nanoseconds() < end; relax())
        if (pool.generation != seen) return;
    pthread_mutex_lock(&pool.sleep);
    pool.sleeping++;
    while (pool.generation == seen) pthread_cond_wait(&pool.wake, &pool.sleep);
    pool.sleeping--;
    pthread_mutex_unlock(&pool.sleep);
}

static void *worker_main(void *argument) {
    int slot = (int)(intptr_t)argument, wanted = 1;
    for (;;) {
        unsigned seen = pool.generation;
        pool.inside++; /* before reading `open`: the caller closes first, then waits for those inside */
        if (pool.open) {
            wanted = slot < job.threads;
            help(slot);
        }
        pool.inside--;
        await_job(seen, wanted);
    }
    return NULL;
}

/* A thread that cannot be started is no error: the others take its share. */
static void start_workers(int count) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; pool.workers < count; pool.workers++) {
        if (pthread_create(&thread, NULL, worker_main, (void *)(intptr_t)(pool.workers + 1))) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void run_on_workers(void) {
    if (pool.workers < job.threads - 1) start_workers(job.threads - 1);
    pool.open = 1;
    pool.generation++;
    if (pool.sleeping) {
        pthread_mutex_lock(&pool.sleep);
        pthread_mutex_unlock(&pool.sleep);
        pthread_cond_broadcast(&pool.wake);
    }
    take_tasks(0);
    pool.open = 0;
    for (int64_t end = nanoseconds() + SPIN_NANOSECONDS; pool.inside; relax())
        if (nanoseconds() > end) sched_yield(); /* a worker may be waiting for this core */
}

static void openmp_member(void *unused) { help(openmp.thread_number()); }

/* Run tasks 0 to `tasks` - 1. While one caller has the pool, any other runs its tasks alone. */
static void run_on_pool(task_fn run, void *context, int64_t tasks, int threads) {
    if (threads > tasks) threads = (int)tasks;
    if (threads < 2 || pthread_mutex_trylock(&pool.in_use)) {
        for (int64_t task = 0; task < tasks; task++) run(context, task, 0);
        return;
    }
    job.run = run;
    job.context = context;
    job.threads = threads;
    fegetenv(&job.environment);
    for (int i = 0; i < threads; i++) {
        atomic_store_explicit(&job.shares[i].next, tasks * i / threads, memory_order_relaxed);
        job.shares[i].end = tasks * (i + 1) / threads;
    }
    /* The team keeps the size that its owner chose: resizing it would restart its threads. */
    if (openmp.parallel)
        openmp.parallel(openmp_member, NULL, 0, 0);
    else
        run_on_workers();
    pthread_mutex_unlock(&pool.in_use);
}

/* A forked child has none of the parent's threads, neither ours nor OpenMP's. */
static void reset_pool(void) {
    pthread_mutex_init(&pool.in_use, NULL);
    pthread_mutex_init(&pool.sleep, NULL);
    pthread_cond_init(&pool.wake, NULL);
    pool.workers = 0;
    pool.open = 0;
    pool.inside = 0;
    pool.sleeping = 0;
    openmp.parallel = NULL;
}

static void init_pool(void) {
    reset_pool();
    pthread_atfork(NULL, NULL, reset_pool);
}

static int find_openmp(void) {
    void *runtime = dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (!runtime) runtime = RTLD_DEFAULT;
    openmp.thread_number = dlsym(runtime, "omp_get_thread_num");
    if (openmp.thread_number) openmp.parallel = dlsym(runtime, "GOMP_parallel");
    return openmp.parallel != NULL;
}

#endif
