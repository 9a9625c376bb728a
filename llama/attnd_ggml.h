/* What ggml-cpu.patch makes ggml's CPU backend call. libattnd-ggml.so exports nothing else. */
#ifndef ATTND_GGML_H
#define ATTND_GGML_H

#include <stdbool.h>

#define ATTND_GGML_API __attribute__((visibility("default")))

struct ggml_cgraph;
struct ggml_threadpool;

/* One of the threads that compute a graph. Thread 0 is the one that called ggml_graph_compute. */
struct attnd_ggml_thread {
    int index, count;
    void *work; /* the graph's work buffer, which they share */
    struct ggml_threadpool *pool;
    void (*barrier)(struct ggml_threadpool *pool);
};

/* Reads the environment. If that is wrong, it says why and ends the program. */
ATTND_GGML_API void attnd_ggml_init(void);

/* The calling thread is about to compute a graph, whose inputs may all have changed. */
ATTND_GGML_API void attnd_ggml_begin_graph(void);

/* Every thread calls this for each FLASH_ATTN_EXT and SOFT_MAX node, and all get the same answer:
 * true if the node has been computed, and false if ggml must compute it. */
ATTND_GGML_API bool attnd_ggml_compute(const struct attnd_ggml_thread *thread,
                                       struct ggml_cgraph *graph, int node);

#endif
