/* One call from Python: the GIL, signals, cancellation and errors. */
#include "binding.h"

#include "proto/statuses.h"

#include <dlfcn.h>

/* Python can only be asked whether a signal has come, and only with the GIL. */
enum { SIGNAL_POLL_NS = 50000000 };

static _Thread_local bool in_handler;

struct team openmp_team(int threads)
{
    static attn_team_runner *run;
    if (!run && threads > 1)
        *(void **)&run = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    /* libgomp's threads do not survive a fork. */
    return run && process_forks == 0 ? (struct team){run, threads} : (struct team){0};
}

void session_leave(struct session *session)
{
    session->state = PyEval_SaveThread();
}

void session_return(struct session *session)
{
    PyEval_RestoreThread(session->state);
}

/* Any of the engine's threads asks, but only the main thread can run Python's signal handlers. No
 * other takes the GIL in mid-call. */
static bool is_cancelled(void *context)
{
    struct session *session = context;
    if ((session->abandoned && __atomic_load_n(session->abandoned, __ATOMIC_RELAXED)) ||
        (session->uses_caches && session->owner->closing))
        return true;
    if (!session->on_main_thread)
        return process_exiting;
    if (!pthread_equal(session->thread, pthread_self()) || now_ns() < session->next_signal_ns)
        return false;
    session_return(session);
    in_handler = true;
    bool raised = PyErr_Occurred() || PyErr_CheckSignals() != 0;
    in_handler = false;
    session_leave(session);
    session->next_signal_ns = now_ns() + SIGNAL_POLL_NS;
    return raised;
}

static char *allocate_reply(void *context, size_t size)
{
    struct session *session = context;
    free(session->reply);
    session->reply = aligned_alloc(CACHE_LINE, (size_t)round_up((int64_t)size, CACHE_LINE));
    return session->reply;
}

/* A forked child has none of its parent's threads. */
static attn_status make_ready(struct engine_object *engine, bool uses_caches, attn_error *error)
{
    if (engine->threads_at != process_forks)
        TRY(attn_engine_revive(engine->service.engine, error));
    engine->threads_at = process_forks;
    if (engine_has_caches(engine))
        return service_start_expiry(&engine->service, error);
    if (uses_caches)
        return attn_fail(error, ATTN_CONFLICT, "data_dir",
                         "this Engine cannot use the caches of its data directory: it is closed, "
                         "or it is a copy that fork or pickle made");
    return ATTN_OK;
}

bool session_begin(struct session *session, PyObject *owner, bool uses_caches, PyObject *flag)
{
    static const struct caller python = {is_cancelled, .allocate = allocate_reply};
    if (in_handler) {
        PyErr_SetString(PyExc_RuntimeError,
                        "a signal handler cannot call the attnd that it interrupted");
        return false;
    }
    if (!process_enter())
        return false;
    struct engine_object *engine = (struct engine_object *)owner;
    memset(session, 0, offsetof(struct session, invocation));
    session->owner = engine;
    session->uses_caches = uses_caches;
    session->on_main_thread = on_main_thread();
    session->thread = pthread_self();
    session->next_signal_ns = now_ns() + SIGNAL_POLL_NS;
    session->abandoned = PyByteArray_Check(flag) ? PyByteArray_AsString(flag) : NULL;
    invocation_init(&session->invocation, &engine->service, &python, session, &session->error);
    engine->cache_calls += uses_caches;
    return make_ready(engine, uses_caches, &session->error) == ATTN_OK ||
           session_end(session, NULL);
}

attn_status session_finish(struct session *session, attn_status status)
{
    if (status == ATTN_OK && session->invocation.plan)
        session->metrics = session->invocation.plan->metrics;
    invocation_end(&session->invocation, status == ATTN_OK);
    session_return(session);
    session->owner->flops += session->metrics.flops;
    session->owner->tokens += session->metrics.tokens;
    return status;
}

static PyObject *lenient_text(const char *text)
{
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
}

void raise_error(const attn_error *error)
{
    PyObject *errors = PyImport_ImportModule("attnd.errors");
    PyObject *exception =
        errors ? PyObject_CallMethod(errors, "from_parts", "NIsN", lenient_text(error->message),
                                     statuses[error->status].http, statuses[error->status].code,
                                     lenient_text(error->field))
               : NULL;
    if (exception)
        PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_XDECREF(exception);
    Py_XDECREF(errors);
}

PyObject *session_end(struct session *session, PyObject *result)
{
    free(session->reply);
    session->owner->cache_calls -= session->uses_caches;
    process_leave();
    if (PyErr_Occurred())
        Py_CLEAR(result);
    else if (!result && !session->on_main_thread && process_exiting)
        PyErr_SetNone(PyExc_SystemExit);
    else if (!result && session->error.status)
        raise_error(&session->error);
    else if (!result)
        PyErr_NoMemory();
    return result;
}
