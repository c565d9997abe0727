// The sum of each row, for rows as short as a router's. An item to a row.

KERNEL(64) sum_rows(Tensor x, Tensor out) {
    uint4 at = nth_row(x, get_global_id(0));
    if (at.w >= x.ne[3]) return;
    global const float *row = GLOBAL(const float, row_at(x, at.y, at.z, at.w));
    float sum = 0.0f;
    for (uint i = 0; i < x.ne[0]; i++) sum += row[i];
    *GLOBAL(float, row_at(out, at.y, at.z, at.w)) = sum;
}
