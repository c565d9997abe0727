// Lists a batch's picks by expert, in `length` places. Each expert starts at a multiple of `columns`, and the gaps
// hold NO_PICK. The order within an expert varies from run to run, and no product depends on it.
#include "routes.cl"

KERNEL(64) sort_picks(Routes routes, uint columns, uint length) {
    local uint next[MAX_EXPERTS];
    global uint *sorted = GLOBAL(uint, routes.sorted);
    uint id = get_local_id(0);
    for (uint expert = id; expert < routes.experts; expert += 64) next[expert] = 0;
    for (uint place = id; place < length; place += 64) sorted[place] = NO_PICK;
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    for (uint pick = id; pick < routes.picks; pick += 64) atomic_inc(next + expert_of(routes, pick));
    barrier(CLK_LOCAL_MEM_FENCE);
    if (id == 0)
        for (uint expert = 0, start = 0; expert < routes.experts; expert++) {
            uint count = next[expert];
            next[expert] = start;
            start += (count + columns - 1) / columns * columns;
        }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint pick = id; pick < routes.picks; pick += 64) sorted[atomic_inc(next + expert_of(routes, pick))] = pick;
}
