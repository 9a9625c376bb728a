/* A diagnosis of a request in any encoding. */
#include "binding.h"

#include "core/plan/plan.h"
#include "proto/decode.h"
#include "proto/diagnosis.h"

/* Without the GIL. */
static attn_status diagnose(struct session *session, struct call *call, json_t **report)
{
    int64_t start = now_ns();
    attn_plan *plan;
    attn_diagnosis diagnosis;
    TRY(call_check_metadata(call, &session->error));
    TRY(session_plan(session, &call->request, &plan));
    attn_status status = attn_plan_diagnose(plan, &diagnosis, &session->error);
    if (status == ATTN_OK) {
        *report = encode_diagnosis(&diagnosis, plan->analysis, ms_since(start), call->return_html);
        attn_diagnosis_free(&diagnosis);
    }
    attn_plan_destroy(plan);
    return status;
}

PyObject *engine_diagnose(PyObject *self, PyObject *arguments)
{
    struct bytes body;
    PyObject *options, *flag;
    struct session session;
    if (!PyArg_ParseTuple(arguments, "y#O!O", &body.data, &body.size, &PyDict_Type, &options,
                          &flag) ||
        !session_begin(&session, self, flag))
        return NULL;
    struct call call;
    json_t *report = NULL;
    call_init(&call, CALL_DIAGNOSIS);
    if (framing_refuse_foreign(body, &session.error) == ATTN_OK &&
        call_decode(&call, framing_detect(body), body, &session.error) == ATTN_OK &&
        read_options(&call, options, &session.error) == ATTN_OK) {
        session_leave(&session);
        diagnose(&session, &call, &report);
        session_return(&session);
    }
    call_free(&call);
    return session_end(&session, json_to_bytes(report));
}
