/* The module `_attnd`, with which attnd.Engine runs libattn inside Python.
 *
 * It validates nothing itself: calls are read by the same code and tables as the server's. Whatever
 * may take time runs without the GIL, between session_leave and session_return. */
#ifndef PYTHON_BINDING_H
#define PYTHON_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "core/problem/metrics.h"
#include "proto/fields.h"
#include "service/registry.h"

/* The GIL guards all but the engine and the registry, which have their own locks. */
struct engine_object {
    PyObject base;
    attn_engine *engine;
    struct registry registry;
    int64_t forks; /* that this process had behind it when the engine's threads were started */
    int64_t next_expiry_ns;
    double flops;
    int64_t tokens;
};

/* One call from Python. */
struct session {
    struct engine_object *owner;
    pthread_t caller;
    PyThreadState *state;
    const volatile char *abandoned; /* another thread sets it to cancel the call; may be NULL */
    int64_t next_signal_ns;
    attn_error error;
};

/* False, with an exception, on failure. `flag` is a bytearray or None. */
bool session_begin(struct session *session, PyObject *owner, PyObject *flag);
void session_leave(struct session *session);
void session_return(struct session *session);
bool session_cancelled(void *session);
/* Plans a request that the session can cancel. */
attn_status session_plan(struct session *session, struct request *request, attn_plan **plan);
void session_count(struct session *session, const struct metrics *metrics);

/* Gives `result`; or, if that is NULL, raises the session's error unless Python has one already. */
PyObject *session_end(struct session *session, PyObject *result);

bool session_watch_forks(void);
int64_t session_forks(void);

/* PyTorch's threads, through the OpenMP that it has loaded. */
struct team openmp_team(int threads);

/* As the exception that the HTTP client would raise. */
void raise_error(const attn_error *error);

/* Sets options from a dict of None, bool, int, float and str. */
attn_status read_options(struct call *call, PyObject *options, attn_error *error);

PyObject *engine_attend(PyObject *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *engine_sdpa(PyObject *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *engine_diagnose(PyObject *self, PyObject *arguments);
PyObject *engine_manage(PyObject *self, PyObject *arguments);

/* Takes the value, which may be NULL, and gives its text as bytes. */
PyObject *json_to_bytes(json_t *value);

#endif
