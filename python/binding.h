/* The module `_attnd`, with which attnd.Engine runs the service inside Python.
 *
 * It validates nothing itself: calls are read by the same code and tables as the server's.
 *
 * A thread that holds the GIL never waits for the locks of a service that others may be using. All
 * that takes them runs between session_leave and session_return. */
#ifndef PYTHON_BINDING_H
#define PYTHON_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "service/operations.h"

#include <sys/queue.h>

/* The GIL guards all but the service, which has its own locks. */
struct engine_object {
    PyObject base;
    struct service service;
    int64_t opened_at, threads_at; /* process_forks, when the service and the threads started */
    bool open;
    atomic_bool closing;
    int64_t cache_calls; /* under way */
    double flops;
    int64_t tokens;
    LIST_ENTRY(engine_object) link;
};

/* ---- process.c: fork and exit. These need the GIL, but for process_exiting. ---- */

extern int64_t process_forks; /* that lie behind this process */
extern atomic_bool process_exiting;

bool process_watch(PyObject *module); /* false, with an exception, on failure */
bool on_main_thread(void);

/* Fork and exit wait for whatever lies between these two. The first is false, with SystemExit, on
 * any thread but the main one once Python is exiting. */
bool process_enter(void);
void process_leave(void);
bool process_is_nested(void); /* within another such span of this thread, as a finaliser may be */

/* Waits, without the GIL, until some thread has left such a span. */
void process_wait(void);

/* Fork and exit look after the engines that have been added. Removing one closes its service. */
void process_add(struct engine_object *engine);
void process_remove(struct engine_object *engine);

/* False once it is closed, and for a data directory that a parent process opened. */
bool engine_has_caches(const struct engine_object *engine);

/* ---- session.c: one call from Python ---- */

struct session {
    struct engine_object *owner;
    bool uses_caches, on_main_thread;
    pthread_t thread;
    PyThreadState *state;
    const char *abandoned; /* another thread sets it to cancel the call; may be NULL */
    int64_t next_signal_ns;
    char *reply;
    struct metrics metrics; /* of attention, after session_finish */
    attn_error error;
    struct invocation invocation; /* last, since it is cleared apart */
};

/* False, with an exception, on failure. `flag` is a bytearray or None. */
bool session_begin(struct session *session, PyObject *owner, bool uses_caches, PyObject *flag);
void session_leave(struct session *session);
void session_return(struct session *session);

/* Ends the invocation, which commits if `status` is ATTN_OK. Then as session_return. */
attn_status session_finish(struct session *session, attn_status status);

/* Gives `result`; or, if that is NULL, raises the session's error unless Python has one already. */
PyObject *session_end(struct session *session, PyObject *result);

/* PyTorch's threads, through the OpenMP that it has loaded. */
struct team openmp_team(int threads);

/* As the exception that the HTTP client would raise. */
void raise_error(const attn_error *error);

/* ---- The methods that have files of their own ---- */

PyObject *engine_attend(PyObject *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *engine_sdpa(PyObject *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *engine_attend_pages(PyObject *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *engine_call(PyObject *self, PyObject *given);
PyObject *module_prepare(PyObject *module, PyObject *given);

#endif
