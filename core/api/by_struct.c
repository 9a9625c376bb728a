/* The interface by structs. Their layouts are fixed, so they are converted to and from the
 * library's own, which can grow. */
#include "core/plan/plan.h"

/* The members that the fixed struct and the library's both have, as initialisers. */
#define OPTIONS_OF(from)                                                                           \
    .layout = (from).layout, .scale = (from).scale, .causal = (from).causal,                       \
    .align = (from).align, .window_left = (from).window_left, .window_right = (from).window_right, \
    .softcap = (from).softcap, .softmax = (from).softmax, .precision = (from).precision,           \
    .block_size = (from).block_size, .verify = (from).verify, .out_dtype = (from).out_dtype,       \
    .return_lse = (from).return_lse, .return_block_mask = (from).return_block_mask,                \
    .timeout_ms = (from).timeout_ms, .layer = (from).layer, .position = (from).position,           \
    .sparse = (from).sparse, .sparse_threshold = (from).sparse_threshold,                          \
    .sparse_stride = (from).sparse_stride, .min_pcc = (from).min_pcc,                              \
    .max_rel_l2 = (from).max_rel_l2

attn_options attn_default_options(void)
{
    struct options options = options_default();
    return (attn_options){OPTIONS_OF(options)};
}

static struct options own_options(const attn_options *given)
{
    return (struct options){OPTIONS_OF(*given),
                            .sparse_min_weight = options_default().sparse_min_weight};
}

attn_status attn_options_check(const attn_options *options, attn_error *error)
{
    struct options own = own_options(options);
    return options_check(&own, error);
}

attn_status attn_plan_create(attn_engine *engine, const attn_request *request, attn_plan **plan,
                             attn_error *error)
{
    struct request own = {.options = own_options(&request->options),
                          .q = request->q,
                          .k = request->k,
                          .v = request->v,
                          .mask = request->mask,
                          .block_mask = request->block_mask,
                          .q_lens = request->q_lens,
                          .kv_lens = request->kv_lens,
                          .sinks = request->sinks,
                          .alibi_slopes = request->alibi_slopes,
                          .seq_ids = request->seq_ids,
                          .positions = request->positions,
                          .candidate = request->candidate,
                          .scores = request->scores,
                          .probs = request->probs,
                          .cache = request->cache,
                          .cancelled = request->cancelled,
                          .context = request->context};
    return plan_create(engine, &own, plan, error);
}

attn_outputs attn_plan_outputs(const attn_plan *plan)
{
    attn_outputs outputs = plan->outputs;
    outputs.output.data = outputs.lse.data = outputs.block_mask.data = NULL;
    return outputs;
}

attn_status attn_plan_run(attn_plan *plan, const attn_outputs *outputs, attn_metrics *metrics,
                          attn_error *error)
{
    for (const struct output_field *field = output_fields; field->name; field++) {
        const attn_tensor *given = output_tensor(outputs, field);
        attn_tensor *planned = output_tensor(&plan->outputs, field);
        bool fits = planned->dtype && attn_tensor_bytes(given) == attn_tensor_bytes(planned);
        planned->data = fits ? given->data : NULL;
    }
    attn_status status = attn_plan_execute(plan, error);
    const struct metrics *own = &plan->metrics;
    *metrics = (attn_metrics){.threads = (int)own->threads,
                              .backend = own->backend,
                              .precision = own->precision,
                              .softmax = own->softmax,
                              .queue_ms = own->queue_ms,
                              .compute_ms = own->compute_ms,
                              .verify_ms = own->verify_ms,
                              .tokens = own->tokens,
                              .flops = own->flops,
                              .kv_bytes = own->kv_bytes,
                              .blocks_total = own->blocks_total,
                              .blocks_computed = own->blocks_computed,
                              .rows_redone = own->rows_redone,
                              .verified = own->verified,
                              .accuracy = own->accuracy,
                              .sparse = own->sparse,
                              .select_ms = own->select_ms};
    return status;
}
