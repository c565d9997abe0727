// What the patch on the CPU back end's thread pool calls.
//
// When compute has every core, a restore thread has to displace a compute thread, and the others
// then spin at the next barrier on cores that restoring could use. Neither function changes a result.
#pragma once

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

// Whether the graph that this thread is about to run shares its cores with restore threads.
bool llama_paging_is_crowded(void);

// A barrier on two counters that start at zero, whose waiters give their cores up.
void llama_paging_sleeping_barrier(int * arrived, int * passed, int n_threads);

#ifdef __cplusplus
}

namespace llama_paging {

// Runs for as long as one piece of a graph does.
class crowding {
public:
    explicit crowding(bool crowded);
    crowding(const crowding &) = delete;
    ~crowding();
};

}  // namespace llama_paging
#endif
