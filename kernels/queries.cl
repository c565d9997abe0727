// What the attention kernels share. The queries that use one KV head are numbered token by token, so a
// tile of them reads each key once. The context is cut into splits that run side by side.

// Scores are multiplied by log2(e), so that softmax can use exp2. None is as low as this, and unlike
// differences from -INFINITY, those from it are finite.
#define NO_SCORE (-1e30f)

#define HIDDEN 0xfc00fc00u // two halves of minus infinity, in a mask

// A split leaves, for each query: HEAD weighted sums, its top score, its sum of weights, and padding.
#define PARTIAL (HEAD + 4)

// Mirrors `Plan` on the host.
typedef struct {
    ulong out;      // [stream][token][head][HEAD]
    ulong partials; // [stream][token][head][split][PARTIAL], if there is more than one split
    uint splits;
    uint split_tokens;
    uint tiles; // of queries, for one KV head
    uint group; // query heads to a KV head
    float scale;
    float cap;
} Plan;

typedef struct {
    ulong values;
    ulong mask; // 0 without a mask
    uint index; // in the output
    bool real;  // queries past the end repeat the last one
} Query;

INLINE Query nth_query(Tensor q, Tensor mask, Plan plan, uint n, uint kv_head, uint stream) {
    uint count = q.ne[1] * plan.group, kept = min(n, count - 1);
    uint token = kept / plan.group, head = kv_head * plan.group + kept % plan.group;
    Query query = {row_at(q, token, head, stream), row_at(mask, token, 0, stream),
                   (stream * q.ne[1] + token) * q.ne[2] + head, n < count};
    return query;
}

INLINE float score_of(float product, float mask, Plan plan) {
    float scaled = product * plan.scale;
#if CAPPED
    scaled = plan.cap * tanh(scaled / plan.cap);
#endif
    return (scaled + mask) * M_LOG2E_F;
}

INLINE float4 scores_of(float4 products, float4 masks, Plan plan) {
    return (float4)(score_of(products.x, masks.x, plan), score_of(products.y, masks.y, plan),
                    score_of(products.z, masks.z, plan), score_of(products.w, masks.w, plan));
}

// A query that sees nothing gives zeros.
INLINE float reciprocal(float weight) {
    return weight > 0.0f ? 1.0f / weight : 0.0f;
}

// Stores elements `first` to `first` + 3 of a query's result for one split.
INLINE void finish4(Plan plan, Query query, uint split, uint first, float4 sums, float top, float weight) {
    if (!query.real) return;
    global float4 *to;
    if (plan.splits == 1) {
        to = GLOBAL(float4, plan.out) + (size_t)query.index * (HEAD / 4);
        sums *= reciprocal(weight);
    } else {
        to = GLOBAL(float4, plan.partials) + ((size_t)query.index * plan.splits + split) * (PARTIAL / 4);
        if (first == 0) to[HEAD / 4] = (float4)(top, weight, 0.0f, 0.0f);
    }
    to[first / 4] = sums;
}

INLINE void finish(Plan plan, Query query, uint split, uint first, float8 sums, float top, float weight) {
    finish4(plan, query, split, first, sums.lo, top, weight);
    finish4(plan, query, split, first + 4, sums.hi, top, weight);
}
