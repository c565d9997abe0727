// Which experts the tokens of a batch have picked. Picks are numbered token by token.

#define NO_PICK UINT_MAX

// Mirrors `Routes` on the host.
typedef struct {
    ulong ids;    // [token][pick]
    ulong pitch;  // bytes from one token's ids to the next's
    ulong sorted; // what `sort_picks` has made, unless a work-group has one column
    uint used;    // picks for a token
    uint picks;
    uint experts;
    uint unused;
} Routes;

INLINE uint expert_of(Routes routes, uint pick) {
    uint id = GLOBAL(const uint, routes.ids + pick / routes.used * routes.pitch)[pick % routes.used];
    return min(id, routes.experts - 1);
}
