/* Life as a guest in a Python process: the GIL, signals, fork and PyTorch's threads. */
#include "binding.h"

#include "core/plan/plan.h"
#include "proto/statuses.h"

#include <dlfcn.h>

enum { SIGNAL_POLL_NS = 50000000, EXPIRY_NS = 1000000000 };

/* The GIL guards these. A fork waits until no call is under way, so a child inherits no lock. */
static int64_t calls, forks_waiting, forks;
static _Thread_local int own_calls; /* a finaliser may make one within another */
static _Thread_local bool in_handler;

static void yield_briefly(void)
{
    PyThreadState *state = PyEval_SaveThread();
    nanosleep(&(struct timespec){.tv_nsec = POLL_NS}, NULL);
    PyEval_RestoreThread(state);
}

static PyObject *before_fork(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(arguments))
{
    for (forks_waiting++; calls > own_calls;)
        yield_briefly();
    Py_RETURN_NONE;
}

static PyObject *in_parent(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(arguments))
{
    forks_waiting--;
    Py_RETURN_NONE;
}

static PyObject *in_child(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(arguments))
{
    forks_waiting = 0;
    forks++;
    Py_RETURN_NONE;
}

bool session_watch_forks(void)
{
    static PyMethodDef hooks[] = {{"before", before_fork, METH_NOARGS, NULL},
                                  {"after_in_parent", in_parent, METH_NOARGS, NULL},
                                  {"after_in_child", in_child, METH_NOARGS, NULL}};
    PyObject *os = PyImport_ImportModule("os");
    PyObject *function = os ? PyObject_GetAttrString(os, "register_at_fork") : NULL;
    PyObject *keywords = Py_BuildValue(
        "{sN sN sN}", hooks[0].ml_name, PyCFunction_New(&hooks[0], NULL), hooks[1].ml_name,
        PyCFunction_New(&hooks[1], NULL), hooks[2].ml_name, PyCFunction_New(&hooks[2], NULL));
    PyObject *result =
        function && keywords ? PyObject_VectorcallDict(function, NULL, 0, keywords) : NULL;
    Py_XDECREF(os);
    Py_XDECREF(function);
    Py_XDECREF(keywords);
    Py_XDECREF(result);
    return result;
}

int64_t session_forks(void)
{
    return forks;
}

struct team openmp_team(int threads)
{
    static attn_team_runner *run;
    if (!run && threads > 1)
        *(void **)&run = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    /* libgomp's threads do not survive a fork. */
    return run && forks == 0 ? (struct team){run, threads} : (struct team){0};
}

void session_count(struct session *session, const struct metrics *metrics)
{
    session->owner->flops += metrics->flops;
    session->owner->tokens += metrics->tokens;
}

static void expire(struct session *session, int64_t now)
{
    session->owner->next_expiry_ns = now + EXPIRY_NS;
    session_leave(session);
    registry_expire(&session->owner->registry);
    session_return(session);
}

bool session_begin(struct session *session, PyObject *owner, PyObject *flag)
{
    if (in_handler) {
        PyErr_SetString(PyExc_RuntimeError,
                        "a signal handler cannot call the attnd that it interrupted");
        return false;
    }
    while (forks_waiting && !own_calls)
        yield_briefly();
    calls++;
    own_calls++;
    int64_t now = now_ns();
    struct engine_object *engine = (struct engine_object *)owner;
    *session =
        (struct session){engine, pthread_self(), .next_signal_ns = now + SIGNAL_POLL_NS,
                         .abandoned = PyByteArray_Check(flag) ? PyByteArray_AsString(flag) : NULL};
    if (engine->forks != forks && attn_engine_revive(engine->engine, &session->error) != ATTN_OK)
        return session_end(session, NULL);
    engine->forks = forks;
    if (now >= engine->next_expiry_ns)
        expire(session, now);
    return true;
}

void session_leave(struct session *session)
{
    session->state = PyEval_SaveThread();
}

void session_return(struct session *session)
{
    PyEval_RestoreThread(session->state);
}

/* Any of the engine's threads asks, but only the caller's can run Python's signal handlers. */
bool session_cancelled(void *context)
{
    struct session *session = context;
    if (session->abandoned && *session->abandoned)
        return true;
    if (!pthread_equal(session->caller, pthread_self()) || now_ns() < session->next_signal_ns)
        return false;
    session_return(session);
    in_handler = true;
    bool raised = PyErr_Occurred() || PyErr_CheckSignals() != 0;
    in_handler = false;
    session_leave(session);
    session->next_signal_ns = now_ns() + SIGNAL_POLL_NS;
    return raised;
}

attn_status session_plan(struct session *session, struct request *request, attn_plan **plan)
{
    request->cancelled = session_cancelled;
    request->context = session;
    return plan_create(session->owner->engine, request, plan, &session->error);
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
    calls--;
    own_calls--;
    if (PyErr_Occurred())
        Py_CLEAR(result);
    else if (!result && session->error.status)
        raise_error(&session->error);
    else if (!result)
        PyErr_NoMemory();
    return result;
}
