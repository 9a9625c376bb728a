/* The journal is a rollback journal, so that all that has been committed is in the one file: a lost
 * write-ahead log would silently undo saves. It stays in place, so that a full disk can be emptied.
 */
#include "index.h"

#include <sqlite3.h>
#include <stdlib.h>
#include <string.h>

enum { APPLICATION_ID = 0x6174746e /* "attn" */, JOURNAL_BYTES = 64 << 10 };

static const char schema[] = "BEGIN;"
                             "CREATE TABLE caches (key INTEGER PRIMARY KEY, name TEXT, design "
                             "TEXT, ttl_s REAL, sequence_ttl_s REAL, checksum INTEGER);"
                             "CREATE TABLE entries (id INTEGER PRIMARY KEY, cache INTEGER "
                             "REFERENCES caches ON DELETE CASCADE,"
                             " is_block INTEGER, name BLOB, used INTEGER, version INTEGER, "
                             "manifest BLOB, UNIQUE (cache, is_block, name));"
                             "CREATE INDEX blocks_by_use ON entries (used) WHERE is_block;"
                             "CREATE TABLE segments (number INTEGER PRIMARY KEY, bytes INTEGER);"
                             "CREATE TABLE uses (entry INTEGER REFERENCES entries ON DELETE "
                             "CASCADE, segment INTEGER REFERENCES segments,"
                             " PRIMARY KEY (entry, segment)) WITHOUT ROWID;"
                             "CREATE INDEX uses_by_segment ON uses (segment);"
                             "PRAGMA application_id = 0x6174746e; PRAGMA user_version = 1;"
                             "COMMIT";

static const char setup[] = "PRAGMA temp_store = MEMORY; PRAGMA foreign_keys = ON;"
                            "CREATE TEMP TABLE doubtful (segment INTEGER PRIMARY KEY);"
                            "CREATE TEMP TRIGGER doubt AFTER DELETE ON uses BEGIN INSERT OR IGNORE "
                            "INTO doubtful VALUES (old.segment); END";

enum statement {
    DEFINE,
    ADD_SEGMENT,
    ERASE,
    PUT,
    USE,
    ERASE_CACHE,
    COLLECT,
    GET,
    HAS_SEGMENT,
    OLDEST,
    CACHES,
    SEQUENCES,
    FILE_BYTES,
    STATEMENTS
};

static const char *const texts[STATEMENTS] = {
    [DEFINE] = "INSERT INTO caches VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT DO UPDATE SET ttl_s "
               "= ?4, sequence_ttl_s = ?5, checksum = ?6 WHERE checksum != ?6",
    [ADD_SEGMENT] = "INSERT OR IGNORE INTO segments VALUES (?, ?)",
    [ERASE] = "DELETE FROM entries WHERE (cache, is_block, name) = (?, ?, ?)",
    [PUT] = "INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?)",
    [USE] = "INSERT INTO uses VALUES (?, ?)",
    [ERASE_CACHE] = "DELETE FROM caches WHERE key = ?",
    [COLLECT] = "DELETE FROM segments WHERE number IN doubtful AND NOT EXISTS (SELECT 1 FROM uses "
                "WHERE segment = number) RETURNING number, bytes",
    [GET] = "SELECT cache, name, used, version, manifest FROM entries WHERE (cache, is_block, "
            "name) = (?, ?, ?)",
    [HAS_SEGMENT] = "SELECT 1 FROM segments WHERE number = ?",
    [OLDEST] = "SELECT cache, name FROM entries WHERE is_block ORDER BY used LIMIT ?",
    [CACHES] = "SELECT * FROM caches ORDER BY key",
    [SEQUENCES] =
        "SELECT cache, name, used, version, manifest FROM entries WHERE cache = ? AND is_block = 0",
    [FILE_BYTES] = "PRAGMA page_count",
};

struct index {
    pthread_mutex_t mutex;
    sqlite3 *db;
    sqlite3_stmt *statements[STATEMENTS];
    void (*retire)(void *context, uint64_t segment);
    void *context;
    _Atomic int64_t segment_bytes, file_bytes;
    int64_t page_size;
};

/* Returns from the calling function unless `call` gives SQLITE_OK. */
#define SQL(call)                                                                                  \
    do {                                                                                           \
        int sql_result = (call);                                                                   \
        if (sql_result != SQLITE_OK)                                                               \
            return sql_result;                                                                     \
    } while (0)

static attn_status explain(int result, attn_error *error)
{
    switch (result) {
    case SQLITE_OK: return ATTN_OK;
    case SQLITE_NOMEM: return out_of_memory(error);
    case SQLITE_CORRUPT:
    case SQLITE_NOTADB:
        return attn_fail(error, ATTN_DAMAGED, NULL, "the data folder's index is damaged");
    default:
        return attn_fail(error, ATTN_CACHE_FULL, NULL, "the data folder's index failed: %s",
                         sqlite3_errstr(result));
    }
}

/* Readies a statement, with its first parameter. */
static sqlite3_stmt *start(const struct index *index, enum statement which, int64_t first)
{
    sqlite3_stmt *statement = index->statements[which];
    sqlite3_reset(statement);
    sqlite3_bind_int64(statement, 1, first);
    return statement;
}

static sqlite3_stmt *start_on_entry(const struct index *index, enum statement which,
                                    const struct entry_row *row)
{
    sqlite3_stmt *statement = start(index, which, row->cache.key);
    sqlite3_bind_int(statement, 2, row->name.id == BLOCK_ID);
    sqlite3_bind_blob(statement, 3, &row->name, sizeof row->name, SQLITE_STATIC);
    return statement;
}

static int run(sqlite3_stmt *statement)
{
    sqlite3_step(statement);
    return sqlite3_reset(statement);
}

static int read_number(sqlite3 *db, const char *query, int64_t *number)
{
    sqlite3_stmt *statement;
    SQL(sqlite3_prepare_v2(db, query, -1, &statement, NULL));
    *number = sqlite3_step(statement) == SQLITE_ROW ? sqlite3_column_int64(statement, 0) : 0;
    return sqlite3_finalize(statement);
}

static void measure_file(struct index *index)
{
    sqlite3_stmt *statement = index->statements[FILE_BYTES];
    if (sqlite3_step(statement) == SQLITE_ROW)
        index->file_bytes = sqlite3_column_int64(statement, 0) * index->page_size + JOURNAL_BYTES;
    sqlite3_reset(statement);
}

/* ---- Opening ---- */

static int read_identity(sqlite3 *db, int64_t *application, int64_t *version, int64_t *tables)
{
    SQL(read_number(db, "PRAGMA application_id", application));
    SQL(read_number(db, "PRAGMA user_version", version));
    return read_number(db, "SELECT count(*) FROM sqlite_schema", tables);
}

static int prepare(struct index *index, bool empty)
{
    sqlite3 *db = index->db;
    int64_t sound, strays, bytes;
    SQL(sqlite3_exec(db,
                     "PRAGMA journal_mode = PERSIST; PRAGMA synchronous = FULL; PRAGMA "
                     "journal_size_limit = 65536",
                     NULL, NULL, NULL));
    SQL(sqlite3_exec(db, empty ? schema : "", NULL, NULL, NULL));
    SQL(read_number(db, "SELECT integrity_check = 'ok' FROM pragma_integrity_check", &sound));
    SQL(read_number(db, "SELECT count(*) FROM pragma_foreign_key_check", &strays));
    if (!sound || strays)
        return SQLITE_CORRUPT;
    SQL(sqlite3_exec(db, setup, NULL, NULL, NULL));
    for (int i = 0; i < STATEMENTS; i++)
        SQL(sqlite3_prepare_v3(db, texts[i], -1, SQLITE_PREPARE_PERSISTENT, &index->statements[i],
                               NULL));
    SQL(read_number(db, "PRAGMA page_size", &index->page_size));
    SQL(read_number(db, "SELECT total(bytes) FROM segments", &bytes));
    index->segment_bytes = bytes;
    measure_file(index);
    return SQLITE_OK;
}

attn_status index_open(const char *path, bool fresh,
                       void (*retire)(void *context, uint64_t segment), void *context,
                       struct index **opened, attn_error *error)
{
    struct index *index = *opened = malloc(sizeof *index);
    if (!index)
        return out_of_memory(error);
    *index = (struct index){PTHREAD_MUTEX_INITIALIZER, .retire = retire, .context = context};
    int64_t application = 0, version = 0, tables = 0;
    TRY(explain(
        sqlite3_open_v2(path, &index->db, SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX, NULL),
        error));
    sqlite3_busy_timeout(index->db, 5000); /* someone may be looking at it */
    TRY(explain(read_identity(index->db, &application, &version, &tables), error));
    if (application == APPLICATION_ID && version > FOLDER_VERSION)
        return attn_fail(
            error, ATTN_CONFLICT, NULL,
            "the data folder has version %d, from a newer attnd; this one reads version %d",
            (int)version, FOLDER_VERSION);
    bool empty = fresh && tables == 0;
    return explain(empty || (application == APPLICATION_ID && version == FOLDER_VERSION)
                       ? prepare(index, empty)
                       : SQLITE_CORRUPT,
                   error);
}

void index_close(struct index *index)
{
    if (!index)
        return;
    for (int i = 0; i < STATEMENTS; i++)
        sqlite3_finalize(index->statements[i]);
    sqlite3_close(index->db);
    free(index);
}

/* ---- Changing ---- */

static int64_t seal_of(const struct cache_row *row)
{
    struct {
        uint64_t name, config;
        double ttl_s, sequence_ttl_s;
    } parts = {checksum(row->name, strlen(row->name)), checksum(row->config, strlen(row->config)),
               row->ttl_s, row->sequence_ttl_s};
    return (int64_t)checksum(&parts, sizeof parts);
}

static int define(const struct index *index, const struct cache_row *row)
{
    sqlite3_stmt *statement = start(index, DEFINE, row->key);
    sqlite3_bind_text(statement, 2, row->name, -1, SQLITE_STATIC);
    sqlite3_bind_text(statement, 3, row->config, -1, SQLITE_STATIC);
    sqlite3_bind_double(statement, 4, row->ttl_s);
    sqlite3_bind_double(statement, 5, row->sequence_ttl_s);
    sqlite3_bind_int64(statement, 6, seal_of(row));
    return run(statement);
}

static int put(const struct index *index, const struct entry_row *row)
{
    SQL(define(index, &row->cache));
    SQL(run(start_on_entry(index, ERASE, row)));
    sqlite3_stmt *statement = start_on_entry(index, PUT, row);
    sqlite3_bind_int64(statement, 4, row->used);
    sqlite3_bind_int64(statement, 5, (int64_t)row->version);
    SQL(sqlite3_bind_blob64(statement, 6, row->manifest, row->size, SQLITE_STATIC));
    SQL(run(statement));
    int64_t entry = sqlite3_last_insert_rowid(index->db);
    uint64_t *segments = manifest_segments(row->manifest);
    int result = segments ? SQLITE_OK : SQLITE_NOMEM;
    for (size_t i = 0; result == SQLITE_OK && segments[i]; i++) {
        statement = start(index, USE, entry);
        sqlite3_bind_int64(statement, 2, (int64_t)segments[i]);
        result = run(statement);
    }
    free(segments);
    return result;
}

/* What follows from a change once it is committed. */
struct outcome {
    int64_t growth; /* bytes */
    uint64_t *unused;
    size_t count;
};

static int collect(const struct index *index, struct outcome *outcome)
{
    sqlite3_stmt *statement = index->statements[COLLECT];
    while (sqlite3_step(statement) == SQLITE_ROW) {
        uint64_t *unused = reallocarray(outcome->unused, outcome->count + 1, sizeof *unused);
        if (!unused) {
            sqlite3_reset(statement);
            return SQLITE_NOMEM;
        }
        outcome->unused = unused;
        unused[outcome->count++] = (uint64_t)sqlite3_column_int64(statement, 0);
        outcome->growth -= sqlite3_column_int64(statement, 1);
    }
    return sqlite3_reset(statement);
}

static int apply(const struct index *index, const struct revision *revision,
                 struct outcome *outcome)
{
    SQL(sqlite3_exec(index->db, "BEGIN IMMEDIATE", NULL, NULL, NULL));
    if (revision->define)
        SQL(define(index, revision->define));
    for (int64_t i = 0; i < revision->segment_count; i++) {
        sqlite3_stmt *statement = start(index, ADD_SEGMENT, (int64_t)revision->segments[i].number);
        sqlite3_bind_int64(statement, 2, revision->segments[i].bytes);
        SQL(run(statement));
        outcome->growth += sqlite3_changes(index->db) * revision->segments[i].bytes;
    }
    for (int64_t i = 0; i < revision->put_count; i++)
        SQL(put(index, &revision->put[i]));
    for (int64_t i = 0; i < revision->erase_count; i++)
        SQL(run(start_on_entry(index, ERASE, &revision->erase[i])));
    if (revision->erase_cache)
        SQL(run(start(index, ERASE_CACHE, revision->erase_cache)));
    SQL(collect(index, outcome));
    return sqlite3_exec(index->db, "DELETE FROM doubtful; COMMIT", NULL, NULL, NULL);
}

attn_status index_revise(struct index *index, const struct revision *revision, attn_error *error)
{
    struct outcome outcome = {0};
    pthread_mutex_lock(&index->mutex);
    int result = apply(index, revision, &outcome);
    if (result == SQLITE_OK)
        index->segment_bytes += outcome.growth;
    else
        sqlite3_exec(index->db, "ROLLBACK", NULL, NULL, NULL);
    measure_file(index);
    pthread_mutex_unlock(&index->mutex);
    for (size_t i = 0; result == SQLITE_OK && i < outcome.count; i++)
        index->retire(index->context, outcome.unused[i]);
    free(outcome.unused);
    return explain(result, error);
}

/* ---- Reading ---- */

static void read_name(sqlite3_stmt *statement, struct entry_row *row)
{
    const void *name = sqlite3_column_blob(statement, 1);
    row->cache.key = sqlite3_column_int64(statement, 0);
    if (name && sqlite3_column_bytes(statement, 1) == sizeof row->name)
        memcpy(&row->name, name, sizeof row->name);
}

static const char *text_at(sqlite3_stmt *statement, int column)
{
    const char *text = (const char *)sqlite3_column_text(statement, column);
    return text ? text : "";
}

static bool read_entry(sqlite3_stmt *statement, struct entry_row *row)
{
    read_name(statement, row);
    row->used = sqlite3_column_int64(statement, 2);
    row->version = (uint64_t)sqlite3_column_int64(statement, 3);
    const void *bytes = sqlite3_column_blob(statement, 4);
    row->size = bytes ? (size_t)sqlite3_column_bytes(statement, 4) : 0;
    row->manifest = malloc(row->size + 1);
    if (row->manifest && bytes)
        memcpy(row->manifest, bytes, row->size);
    return row->manifest;
}

attn_status index_get(struct index *index, struct entry_row *row, attn_error *error)
{
    row->manifest = NULL;
    pthread_mutex_lock(&index->mutex);
    sqlite3_stmt *statement = start_on_entry(index, GET, row);
    bool short_of_memory = sqlite3_step(statement) == SQLITE_ROW && !read_entry(statement, row);
    int result = sqlite3_reset(statement);
    pthread_mutex_unlock(&index->mutex);
    return explain(short_of_memory ? SQLITE_NOMEM : result, error);
}

static int look_for_segment(struct index *index, uint64_t number)
{
    pthread_mutex_lock(&index->mutex);
    int result = sqlite3_step(start(index, HAS_SEGMENT, (int64_t)number));
    sqlite3_reset(index->statements[HAS_SEGMENT]);
    pthread_mutex_unlock(&index->mutex);
    return result;
}

bool index_may_have_segment(struct index *index, uint64_t number)
{
    return look_for_segment(index, number) != SQLITE_DONE;
}

bool index_has_segment(struct index *index, uint64_t number)
{
    return look_for_segment(index, number) == SQLITE_ROW;
}

int index_oldest_blocks(struct index *index, struct entry_row rows[], int most)
{
    int count = 0;
    pthread_mutex_lock(&index->mutex);
    sqlite3_stmt *statement = start(index, OLDEST, most);
    while (sqlite3_step(statement) == SQLITE_ROW)
        read_name(statement, &rows[count++]);
    sqlite3_reset(statement);
    pthread_mutex_unlock(&index->mutex);
    return count;
}

static attn_status visit_cache(struct index *index, sqlite3_stmt *caches,
                               const struct index_visitor *visitor, attn_error *error)
{
    struct cache_row cache = {sqlite3_column_int64(caches, 0), text_at(caches, 1),
                              text_at(caches, 2), sqlite3_column_double(caches, 3),
                              sqlite3_column_double(caches, 4)};
    TRY(explain(seal_of(&cache) == sqlite3_column_int64(caches, 5) ? SQLITE_OK : SQLITE_CORRUPT,
                error));
    TRY(visitor->cache(visitor->context, &cache, error));
    sqlite3_stmt *sequences = start(index, SEQUENCES, cache.key);
    while (sqlite3_step(sequences) == SQLITE_ROW) {
        struct entry_row row = {0};
        attn_status status = read_entry(sequences, &row)
                                 ? visitor->sequence(visitor->context, &row, error)
                                 : out_of_memory(error);
        free(row.manifest);
        TRY(status);
    }
    return explain(sqlite3_reset(sequences), error);
}

/* It runs before any other thread uses the index. */
attn_status index_visit(struct index *index, const struct index_visitor *visitor, attn_error *error)
{
    sqlite3_stmt *caches = index->statements[CACHES];
    while (sqlite3_step(caches) == SQLITE_ROW)
        TRY(visit_cache(index, caches, visitor, error));
    return explain(sqlite3_reset(caches), error);
}

int64_t index_folder_bytes(const struct index *index)
{
    return index->segment_bytes + index->file_bytes;
}
