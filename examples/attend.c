/* Attention through libattn, with no server.
 *
 *     cc attend.c $(pkg-config --cflags --libs attn) -o attend
 */
#include <attn.h>
#include <stdio.h>

int main(void)
{
    float queries[] = {1, 0}, keys[] = {1, 0, 0, 1}, values[] = {1, 2, 3, 4}, output[2] = {0};
    attn_tensor q = {.data = queries, .dtype = ATTN_F32, .rank = 2, .shape = {1, 2}};
    attn_tensor k = {.data = keys, .dtype = ATTN_F32, .rank = 2, .shape = {2, 2}};
    attn_tensor v = {.data = values, .dtype = ATTN_F32, .rank = 2, .shape = {2, 2}};
    attn_engine *engine = NULL;
    attn_call *call = NULL;
    attn_plan *plan = NULL;
    attn_error error;

    /* ATTN_OK is zero. */
    bool failed = attn_engine_open(NULL, &engine, &error) || attn_call_create(&call, &error) ||
                  attn_call_set_tensor(call, "q", &q, &error) ||
                  attn_call_set_tensor(call, "k", &k, &error) ||
                  attn_call_set_tensor(call, "v", &v, &error) ||
                  attn_call_set_option(call, "verify", "full", &error) ||
                  attn_call_plan(engine, call, &plan, &error);
    if (!failed) {
        attn_plan_output(plan, "output")->data = output; /* of attn_tensor_bytes() */
        failed = attn_plan_execute(plan, &error);
    }
    if (failed)
        fprintf(stderr, "%s\n", error.message);
    else
        printf("%.4f %.4f, with a relative error of %.1g\n", output[0], output[1],
               attn_plan_number(plan, "accuracy.rel_l2"));
    attn_plan_destroy(plan);
    attn_call_destroy(call);
    attn_engine_destroy(engine);
    return failed;
}
