/* One step of two sequences over the caller's own pages, in which keys and values lie side by side.
 *
 *     cc paged.c $(pkg-config --cflags --libs attn) -o paged
 */
#include <attn.h>
#include <stdio.h>

enum { PAGES = 3, PAGE = 2, WIDTH = 2 };

int main(void)
{
    /* [page][token][a key, and then its value] */
    float pool[PAGES][PAGE][2 * WIDTH] = {
        {{0, 0, 5, 6}}, {{0, 0, 7, 8}, {0, 0, 9, 10}}, {{1, 0, 1, 2}, {0, 1, 3, 4}}};
    float queries[2][WIDTH] = {{1, 0}, {1, 0}}, output[2][WIDTH] = {{0}};
    int32_t offsets[] = {0, 1, 2}, lengths[] = {2, 3}, table[2][2] = {{2, -1}, {1, 0}};
    const int64_t strides[] = {(int64_t)PAGE * 2 * WIDTH, 0, (int64_t)2 * WIDTH, 1};
    const struct {
        const char *name;
        attn_tensor tensor;
    } inputs[] = {{"q", {queries, ATTN_F32, 3, {2, 1, WIDTH}}},
                  {"k", {pool, ATTN_F32, 4, {PAGES, 1, PAGE, WIDTH}}},
                  {"v", {&pool[0][0][WIDTH], ATTN_F32, 4, {PAGES, 1, PAGE, WIDTH}}},
                  {"cu_seqlens_q", {offsets, ATTN_I32, 1, {3}}},
                  {"kv_lens", {lengths, ATTN_I32, 1, {2}}},
                  {"block_table", {table, ATTN_I32, 2, {2, 2}}}};
    attn_engine *engine = NULL;
    attn_call *call = NULL;
    attn_plan *plan = NULL;
    attn_error error;

    bool failed = attn_engine_open(NULL, &engine, &error) || attn_call_create(&call, &error);
    for (size_t i = 0; !failed && i < sizeof inputs / sizeof *inputs; i++)
        failed = attn_call_set_tensor(call, inputs[i].name, &inputs[i].tensor, &error);
    failed = failed || attn_call_set_strides(call, "k", 4, strides, &error) ||
             attn_call_set_strides(call, "v", 4, strides, &error) ||
             attn_call_plan(engine, call, &plan, &error);
    if (!failed) {
        attn_plan_output(plan, "output")->data = output;
        failed = attn_plan_execute(plan, &error);
    }
    if (failed)
        fprintf(stderr, "%s\n", error.message);
    else
        printf("%.4f %.4f and %.4f %.4f\n", output[0][0], output[0][1], output[1][0], output[1][1]);
    attn_plan_destroy(plan);
    attn_call_destroy(call);
    attn_engine_destroy(engine);
    return failed;
}
