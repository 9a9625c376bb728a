/* Attention through libattn, with no server.
 *
 *     cc attend.c $(pkg-config --cflags --libs attn) -o attend
 */
#include <attn.h>
#include <stdio.h>

int main(void)
{
    float q[] = {1, 0}, k[] = {1, 0, 0, 1}, v[] = {1, 2, 3, 4}, output[2];
    attn_request request = {
        .q = {.data = q, .dtype = ATTN_F32, .rank = 2, .shape = {1, 2}},
        .k = {.data = k, .dtype = ATTN_F32, .rank = 2, .shape = {2, 2}},
        .v = {.data = v, .dtype = ATTN_F32, .rank = 2, .shape = {2, 2}},
        .options = attn_default_options(),
    };
    attn_engine *engine;
    attn_error error;
    if (attn_engine_create(&(attn_engine_config){0}, &engine, &error) != ATTN_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }

    attn_plan *plan = NULL;
    attn_metrics metrics;
    attn_status status = attn_plan_create(engine, &request, &plan, &error);
    if (status == ATTN_OK) {
        attn_outputs outputs = attn_plan_outputs(plan);
        outputs.output.data = output; /* of attn_tensor_bytes(&outputs.output) */
        status = attn_plan_run(plan, &outputs, &metrics, &error);
    }
    if (status == ATTN_OK)
        printf("%.4f %.4f, with a relative error of %.1g\n", output[0], output[1],
               metrics.accuracy.rel_l2);
    else
        fprintf(stderr, "%s\n", error.message);
    attn_plan_destroy(plan);
    attn_engine_destroy(engine);
    return status != ATTN_OK;
}
