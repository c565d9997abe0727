// Starts a team's threads, and hands them their work.
#include "llama-paging-team.h"

llama_paging_team::~llama_paging_team() {
    if (threads.empty()) {
        return;
    }
    {
        const std::lock_guard<std::mutex> lock(mutex);
        ending = true;
    }
    begun.notify_all();
    for (std::thread & thread : threads) {
        thread.join();
    }
}

bool llama_paging_team::run(int count, void (*work)(void *, int), void * data) noexcept {
    try {
        while (int(threads.size()) + 1 < count) {
            threads.emplace_back(&llama_paging_team::serve, this, int(threads.size()) + 1, round);
        }
    } catch (const std::exception &) {
        return false;
    }
    std::unique_lock<std::mutex> lock(mutex);
    job     = { work, data, count };
    working = count - 1;
    ++round;
    lock.unlock();
    begun.notify_all();
    work(data, 0);
    lock.lock();
    finished.wait(lock, [&] { return working == 0; });
    return true;
}

void llama_paging_team::serve(int index, unsigned round_seen) {
    std::unique_lock<std::mutex> lock(mutex);
    for (;;) {
        begun.wait(lock, [&] { return ending || (round != round_seen && index < job.count); });
        if (ending) {
            return;
        }
        round_seen = round;
        lock.unlock();
        job.work(job.data, index);
        lock.lock();
        if (--working == 0) {
            finished.notify_one();
        }
    }
}
