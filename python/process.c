/* Fork and exit. Each waits until no other thread is in a call, so that a child inherits no lock,
 * and Python ends no thread whose stack the pool still uses. */
#include "binding.h"

#include <err.h>

/* The GIL guards these. */
static LIST_HEAD(, engine_object) engines;
static int64_t calls, forks_waiting;
int64_t process_forks;
static unsigned long main_thread;
static _Thread_local int own_calls;

atomic_bool process_exiting;

/* A waiter takes the mutex before it gives up the GIL, so it misses no change. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static int waiters;

void process_wait(void)
{
    waiters++;
    pthread_mutex_lock(&mutex);
    PyThreadState *state = PyEval_SaveThread();
    pthread_cond_wait(&changed, &mutex);
    pthread_mutex_unlock(&mutex);
    PyEval_RestoreThread(state);
    waiters--;
}

static void wake_waiters(void)
{
    if (!waiters)
        return;
    pthread_mutex_lock(&mutex);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&mutex);
}

bool on_main_thread(void)
{
    return PyThread_get_thread_ident() == main_thread;
}

bool process_is_nested(void)
{
    return own_calls > 1;
}

bool process_enter(void)
{
    while (forks_waiting && !own_calls)
        process_wait();
    if (process_exiting && !on_main_thread()) {
        PyErr_SetNone(PyExc_SystemExit); /* which ends a thread in silence */
        return false;
    }
    calls++;
    own_calls++;
    return true;
}

void process_leave(void)
{
    calls--;
    own_calls--;
    wake_waiters();
}

bool engine_has_caches(const struct engine_object *engine)
{
    return engine->open &&
           (!engine->service.registry.storage || engine->opened_at == process_forks);
}

void process_add(struct engine_object *engine)
{
    LIST_INSERT_HEAD(&engines, engine, link);
}

/* There is nobody to raise an exception to. */
static void close_service(struct engine_object *engine)
{
    attn_error error;
    if (!engine_has_caches(engine))
        return;
    engine->open = false;
    if (service_close(&engine->service, &error) != ATTN_OK)
        warnx("attnd: some caches could not be saved: %s", error.message);
}

void process_remove(struct engine_object *engine)
{
    LIST_REMOVE(engine, link);
    close_service(engine);
}

static PyObject *before_fork(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(arguments))
{
    for (forks_waiting++; calls > own_calls;)
        process_wait();
    for (struct engine_object *engine = LIST_FIRST(&engines); engine;
         engine = LIST_NEXT(engine, link))
        service_stop_expiry(&engine->service);
    Py_RETURN_NONE;
}

/* A thread that cannot start now is tried again by the engine's next call, which reports it. */
static PyObject *in_parent(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(arguments))
{
    forks_waiting--;
    for (struct engine_object *engine = LIST_FIRST(&engines); engine;
         engine = LIST_NEXT(engine, link))
        if (!forks_waiting && engine_has_caches(engine))
            service_start_expiry(&engine->service, &(attn_error){0});
    wake_waiters();
    Py_RETURN_NONE;
}

/* Not one of Python's hooks, since it must come before any of those can make a call. */
static void in_child(void)
{
    process_forks++;
    forks_waiting = waiters = 0;
    main_thread = pthread_self();
    pthread_mutex_init(&mutex, NULL);
    pthread_cond_init(&changed, NULL);
}

/* Cancels the calls of daemon threads. The main thread's later exit handlers may still make any. */
static PyObject *before_exit(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(arguments))
{
    for (process_exiting = true; calls > own_calls;)
        process_wait();
    Py_RETURN_NONE;
}

/* Python does not free every object as it exits. */
static void after_exit(void)
{
    for (struct engine_object *engine = LIST_FIRST(&engines); engine;
         engine = LIST_NEXT(engine, link))
        if (engine->service.registry.storage && !engine->cache_calls)
            close_service(engine);
}

static PyMethodDef hooks[] = {{"before_fork", before_fork, METH_NOARGS, NULL},
                              {"after_fork", in_parent, METH_NOARGS, NULL},
                              {"before_exit", before_exit, METH_NOARGS, NULL},
                              {0}};

bool process_watch(PyObject *module)
{
    static const char script[] =
        "import atexit, os, threading\n"
        "os.register_at_fork(before=before_fork, after_in_parent=after_fork)\n"
        "atexit.register(before_exit)\n"
        "main_thread = threading.main_thread().ident\n";
    PyObject *names = PyModule_GetDict(module);
    if (pthread_atfork(NULL, NULL, in_child) != 0 || Py_AtExit(after_exit) != 0)
        return PyErr_NoMemory();
    if (PyModule_AddFunctions(module, hooks) == 0)
        Py_DecRef(PyRun_String(script, Py_file_input, names, names));
    if (!PyErr_Occurred())
        main_thread = PyLong_AsUnsignedLong(PyDict_GetItemString(names, "main_thread"));
    return !PyErr_Occurred();
}
