// Threads that run the pieces of one pass while restoring shares their cores.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

// OpenMP's threads spin as a parallel region begins and ends, and between regions. When one of them has lost its core
// to a restore, the others spin on the rest. These sleep instead.
struct llama_paging_team {
    llama_paging_team() = default;
    llama_paging_team(const llama_paging_team &) = delete;
    ~llama_paging_team();

    // Calls `work` with each index below `count` at once, the first on this thread. Returns false, having called
    // nothing, if the threads cannot be started.
    bool run(int count, void (*work)(void * data, int index), void * data) noexcept;

private:
    void serve(int index, unsigned round_seen);

    std::vector<std::thread> threads;
    std::mutex               mutex;
    std::condition_variable  begun, finished;

    struct {
        void (*work)(void *, int);
        void * data;
        int    count;
    } job = {};

    unsigned round   = 0;
    int      working = 0;
    bool     ending  = false;
};
