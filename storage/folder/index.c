/* The journal is a rollback journal, so that all that has been committed is in the one file: a lost
 * write-ahead log would silently undo saves. It stays in place, so that a full disk can be emptied.
 */
#include "index.h"

#include "storage/base/common.h"

#include <sqlite3.h>
#include <stdlib.h>
#include <string.h>

enum { APPLICATION_ID = 0x6174746e /* "attn" */, JOURNAL_BYTES = 64 << 10 };

// clang-format off
/* The steps from each version to the next. */
static const char *const migrations[FOLDER_VERSION] = {
    ("BEGIN;"
     "CREATE TABLE caches (key INTEGER PRIMARY KEY, name TEXT, design TEXT, ttl_s REAL,"
     "  sequence_ttl_s REAL, checksum INTEGER);"
     "CREATE TABLE entries (id INTEGER PRIMARY KEY,"
     "  cache INTEGER REFERENCES caches ON DELETE CASCADE, is_block INTEGER, name BLOB,"
     "  used INTEGER, version INTEGER, manifest BLOB, UNIQUE (cache, is_block, name));"
     "CREATE INDEX blocks_by_use ON entries (used) WHERE is_block;"
     "CREATE TABLE segments (number INTEGER PRIMARY KEY, bytes INTEGER);"
     "CREATE TABLE uses (entry INTEGER REFERENCES entries ON DELETE CASCADE,"
     "  segment INTEGER REFERENCES segments, PRIMARY KEY (entry, segment)) WITHOUT ROWID;"
     "CREATE INDEX uses_by_segment ON uses (segment);"
     "PRAGMA application_id = 0x6174746e; PRAGMA user_version = 1; COMMIT"),

    ("BEGIN;"
     "ALTER TABLE caches ADD state BLOB;"
     "ALTER TABLE entries ADD state BLOB;"
     "ALTER TABLE uses ADD fingerprint INTEGER DEFAULT 0;"
     "ALTER TABLE segments ADD unscrubbed INTEGER DEFAULT 1;"
     "CREATE INDEX segments_to_scrub ON segments (number) WHERE unscrubbed;"
     "PRAGMA user_version = 2; COMMIT"),
};

/* `released` collects the uses that a change has removed, and not put back as they were. */
static const char setup[] =
    "PRAGMA temp_store = MEMORY; PRAGMA foreign_keys = ON;"
    "CREATE TEMP TABLE released (segment INTEGER, fingerprint INTEGER,"
    "  PRIMARY KEY (segment, fingerprint));"
    "CREATE TEMP TRIGGER on_release AFTER DELETE ON uses BEGIN"
    "  INSERT OR IGNORE INTO released VALUES (old.segment, old.fingerprint); END;"
    "CREATE TEMP TRIGGER on_use AFTER INSERT ON uses BEGIN"
    "  DELETE FROM released WHERE (segment, fingerprint) = (new.segment, new.fingerprint); END";

enum statement {
    DEFINE, ADD_SEGMENT, ERASE, PUT, SET_STATE, USE, ERASE_CACHE, COLLECT, MARK, SCRUBBED, FORGET,
    GET, SEGMENT_BYTES, UNSCRUBBED, SEGMENTS, NEXT_USER, OLDEST, OLDEST_OF,
    CACHES, SEQUENCES, CACHE_SEGMENTS, FILE_PAGES, STATEMENTS
};

#define THE_ENTRY " WHERE (cache, is_block, name) = (?1, ?2, ?3)"
#define SELECT_ENTRY "SELECT cache, name, used, version, manifest, state FROM entries"

static const char *const texts[STATEMENTS] = {
    [DEFINE] = "INSERT INTO caches VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT DO UPDATE"
               " SET ttl_s = ?4, sequence_ttl_s = ?5, checksum = ?6, state = ?7"
               " WHERE checksum != ?6 OR state IS NOT ?7",
    [ADD_SEGMENT] = "INSERT INTO segments VALUES (?, ?, 0)",
    [ERASE] = "DELETE FROM entries" THE_ENTRY,
    [PUT] = "INSERT INTO entries VALUES (NULL, ?1, ?2, ?3, ?5, 0, ?6, ?4)",
    [SET_STATE] = "UPDATE entries SET state = ?4" THE_ENTRY,
    [USE] = "INSERT INTO uses VALUES (?, ?, ?)",
    [ERASE_CACHE] = "DELETE FROM caches WHERE key = ?",
    [COLLECT] = "DELETE FROM segments WHERE number IN (SELECT segment FROM released)"
                " AND NOT EXISTS (SELECT 1 FROM uses WHERE segment = number)"
                " RETURNING number, bytes",
    [MARK] = "UPDATE segments SET unscrubbed = 1 WHERE number IN (SELECT segment FROM released)",
    [SCRUBBED] = "UPDATE segments SET unscrubbed = 0, bytes = ?2 WHERE number = ?1",
    [FORGET] = "DELETE FROM released",
    [GET] = SELECT_ENTRY THE_ENTRY,
    [SEGMENT_BYTES] = "SELECT bytes FROM segments WHERE number = ?",
    [UNSCRUBBED] = "SELECT number, bytes FROM segments WHERE unscrubbed LIMIT ?",
    [SEGMENTS] = "SELECT number, bytes FROM segments",
    [NEXT_USER] = "SELECT cache, name, entry FROM uses JOIN entries ON id = entry"
                  " WHERE segment = ? AND entry > ? ORDER BY entry LIMIT 1",
    [OLDEST] = "SELECT cache, name FROM entries WHERE is_block ORDER BY used LIMIT ?",
    [OLDEST_OF] = "SELECT cache, name FROM entries WHERE is_block = 1 AND cache IN"
                  " (SELECT key FROM caches WHERE instr(caches.name, ?2) = 1) ORDER BY used LIMIT ?1",
    [CACHES] = "SELECT * FROM caches ORDER BY key",
    [SEQUENCES] = SELECT_ENTRY " WHERE cache = ? AND is_block = 0",
    [CACHE_SEGMENTS] = "SELECT number, bytes FROM segments WHERE number IN"
                       " (SELECT segment FROM entries JOIN uses ON entry = id WHERE cache = ?)",
    [FILE_PAGES] = "PRAGMA page_count",
};
// clang-format on

struct index {
    struct mutex mutex;
    sqlite3 *db;
    sqlite3_stmt *statements[STATEMENTS];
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
        return attn_fail(error, ATTN_DAMAGED, NULL, "the data directory's index is damaged");
    default:
        return attn_fail(error, ATTN_CACHE_FULL, NULL, "the data directory's index failed: %s",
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

/* States are stored with a checksum after them. */
static int bind_state(sqlite3_stmt *statement, int parameter, const void *state, size_t size)
{
    char sealed[sizeof(struct entry_state) + sizeof(uint64_t)];
    memcpy(mempcpy(sealed, state, size), &(uint64_t){checksum(state, size)}, sizeof(uint64_t));
    return sqlite3_bind_blob(statement, parameter, sealed, (int)(size + sizeof(uint64_t)),
                             SQLITE_TRANSIENT);
}

static bool read_state(sqlite3_stmt *statement, int column, void *state, size_t size)
{
    const char *sealed = sqlite3_column_blob(statement, column);
    if (!sealed || (size_t)sqlite3_column_bytes(statement, column) != size + sizeof(uint64_t))
        return false;
    memcpy(state, sealed, size);
    return memcmp(sealed + size, &(uint64_t){checksum(state, size)}, sizeof(uint64_t)) == 0;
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
    sqlite3_stmt *statement = index->statements[FILE_PAGES];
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

static int prepare(struct index *index, int64_t version)
{
    sqlite3 *db = index->db;
    int64_t sound, strays, bytes;
    SQL(sqlite3_exec(db,
                     "PRAGMA journal_mode = PERSIST; PRAGMA synchronous = FULL; PRAGMA "
                     "journal_size_limit = 65536",
                     NULL, NULL, NULL));
    SQL(read_number(db, "SELECT integrity_check = 'ok' FROM pragma_integrity_check", &sound));
    SQL(read_number(db, "SELECT count(*) FROM pragma_foreign_key_check", &strays));
    if (!sound || strays)
        return SQLITE_CORRUPT;
    for (; version < FOLDER_VERSION; version++)
        SQL(sqlite3_exec(db, migrations[version], NULL, NULL, NULL));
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

attn_status index_open(const char *path, bool fresh, struct index **opened, attn_error *error)
{
    struct index *index = *opened = malloc(sizeof *index);
    if (!index)
        return out_of_memory(error);
    *index = (struct index){.mutex = MUTEX(RANK_INDEX)};
    int64_t application = 0, version = 0, tables = 0;
    TRY(explain(
        sqlite3_open_v2(path, &index->db, SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX, NULL),
        error));
    sqlite3_busy_timeout(index->db, 5000); /* someone may be looking at it */
    TRY(explain(read_identity(index->db, &application, &version, &tables), error));
    if (application == APPLICATION_ID && version > FOLDER_VERSION)
        return attn_fail(
            error, ATTN_CONFLICT, NULL,
            "the data directory has version %d, from a newer attnd; this one reads version %d",
            (int)version, FOLDER_VERSION);
    bool empty = fresh && tables == 0;
    return explain(empty || (application == APPLICATION_ID && version > 0)
                       ? prepare(index, empty ? 0 : version)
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
    SQL(bind_state(statement, 7, &row->record, sizeof row->record));
    return run(statement);
}

static int put(const struct index *index, const struct entry_row *row)
{
    SQL(define(index, &row->cache));
    if (row->manifest)
        SQL(run(start_on_entry(index, ERASE, row)));
    sqlite3_stmt *statement = start_on_entry(index, row->manifest ? PUT : SET_STATE, row);
    SQL(bind_state(statement, 4, &row->state, sizeof row->state));
    if (!row->manifest)
        return run(statement);
    sqlite3_bind_int64(statement, 5, row->used);
    SQL(sqlite3_bind_blob64(statement, 6, row->manifest, row->size, SQLITE_STATIC));
    SQL(run(statement));
    int64_t entry = sqlite3_last_insert_rowid(index->db);
    struct segment_use *uses = manifest_segments(row->manifest);
    int result = uses ? SQLITE_OK : SQLITE_NOMEM;
    for (size_t i = 0; result == SQLITE_OK && uses[i].segment; i++) {
        statement = start(index, USE, entry);
        sqlite3_bind_int64(statement, 2, (int64_t)uses[i].segment);
        sqlite3_bind_int64(statement, 3, (int64_t)uses[i].fingerprint);
        result = run(statement);
    }
    free(uses);
    return result;
}

/* Adds to `growth` what the segments' bytes change by. */
static int collect(const struct index *index, struct outcome *outcome, int64_t *growth)
{
    sqlite3_stmt *statement = index->statements[COLLECT];
    while (sqlite3_step(statement) == SQLITE_ROW) {
        uint64_t *unused = reallocarray(outcome->unused, outcome->unused_count + 1, sizeof *unused);
        if (!unused) {
            sqlite3_reset(statement);
            return SQLITE_NOMEM;
        }
        outcome->unused = unused;
        unused[outcome->unused_count++] = (uint64_t)sqlite3_column_int64(statement, 0);
        *growth -= sqlite3_column_int64(statement, 1);
    }
    SQL(sqlite3_reset(statement));
    SQL(run(index->statements[MARK]));
    outcome->dead_pages = sqlite3_changes(index->db) > 0;
    return run(index->statements[FORGET]);
}

static int set_segment(const struct index *index, enum statement which, struct segment segment,
                       int64_t *growth)
{
    sqlite3_stmt *statement = start(index, SEGMENT_BYTES, (int64_t)segment.number);
    *growth += segment.bytes -
               (sqlite3_step(statement) == SQLITE_ROW ? sqlite3_column_int64(statement, 0) : 0);
    SQL(sqlite3_reset(statement));
    statement = start(index, which, (int64_t)segment.number);
    sqlite3_bind_int64(statement, 2, segment.bytes);
    return run(statement);
}

static int apply(const struct index *index, const struct revision *revision,
                 struct outcome *outcome, int64_t *growth)
{
    SQL(sqlite3_exec(index->db, "BEGIN IMMEDIATE", NULL, NULL, NULL));
    if (revision->define)
        SQL(define(index, revision->define));
    for (int64_t i = 0; i < revision->segment_count; i++)
        SQL(set_segment(index, ADD_SEGMENT, revision->segments[i], growth));
    if (revision->scrubbed)
        SQL(set_segment(index, SCRUBBED, *revision->scrubbed, growth));
    for (int64_t i = 0; i < revision->put_count; i++)
        SQL(put(index, &revision->put[i]));
    for (int64_t i = 0; i < revision->erase_count; i++)
        SQL(run(start_on_entry(index, ERASE, &revision->erase[i])));
    if (revision->erase_cache)
        SQL(run(start(index, ERASE_CACHE, revision->erase_cache)));
    SQL(collect(index, outcome, growth));
    return sqlite3_exec(index->db, "COMMIT", NULL, NULL, NULL);
}

attn_status index_revise(struct index *index, const struct revision *revision,
                         struct outcome *outcome, attn_error *error)
{
    int64_t growth = 0;
    *outcome = (struct outcome){0};
    mutex_lock(&index->mutex);
    int result = apply(index, revision, outcome, &growth);
    if (result == SQLITE_OK) {
        index->segment_bytes += growth;
    } else {
        sqlite3_exec(index->db, "ROLLBACK", NULL, NULL, NULL);
        outcome->unused_count = 0;
    }
    measure_file(index);
    mutex_unlock(&index->mutex);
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

static struct segment read_segment(sqlite3_stmt *statement, int64_t cache)
{
    return (struct segment){(uint64_t)sqlite3_column_int64(statement, 0),
                            sqlite3_column_int64(statement, 1), cache};
}

static const char *text_at(sqlite3_stmt *statement, int column)
{
    const char *text = (const char *)sqlite3_column_text(statement, column);
    return text ? text : "";
}

/* Version 1 kept the checksum of the ETag of the bucket's copy, with bit 0 set once it had changed.
 */
static struct entry_state state_of_version_1(uint64_t version)
{
    uint64_t base = version & ~UINT64_C(1);
    return (struct entry_state){{MIGRATED, MIGRATED, .base = base},
                                {.first_position = base && base == version ? UNCHANGED : 0}};
}

/* A row whose state fails its checksum gets a manifest of no bytes. */
static bool read_entry(sqlite3_stmt *statement, struct entry_row *row)
{
    read_name(statement, row);
    row->used = sqlite3_column_int64(statement, 2);
    row->version_1 = sqlite3_column_type(statement, 5) == SQLITE_NULL;
    bool sound = row->version_1 || read_state(statement, 5, &row->state, sizeof row->state);
    if (row->version_1 || !sound)
        row->state = state_of_version_1((uint64_t)sqlite3_column_int64(statement, 3));
    const void *bytes = sound ? sqlite3_column_blob(statement, 4) : NULL;
    row->size = bytes ? (size_t)sqlite3_column_bytes(statement, 4) : 0;
    row->manifest = malloc(row->size + 1);
    if (row->manifest && bytes)
        memcpy(row->manifest, bytes, row->size);
    return row->manifest;
}

attn_status index_get(struct index *index, struct entry_row *row, attn_error *error)
{
    row->manifest = NULL;
    mutex_lock(&index->mutex);
    sqlite3_stmt *statement = start_on_entry(index, GET, row);
    bool short_of_memory = sqlite3_step(statement) == SQLITE_ROW && !read_entry(statement, row);
    int result = sqlite3_reset(statement);
    mutex_unlock(&index->mutex);
    return explain(short_of_memory ? SQLITE_NOMEM : result, error);
}

bool index_may_have_segment(struct index *index, uint64_t number)
{
    mutex_lock(&index->mutex);
    int result = sqlite3_step(start(index, SEGMENT_BYTES, (int64_t)number));
    sqlite3_reset(index->statements[SEGMENT_BYTES]);
    mutex_unlock(&index->mutex);
    return result != SQLITE_DONE;
}

struct segment index_unscrubbed_segment(struct index *index)
{
    struct segment segment = {0};
    mutex_lock(&index->mutex);
    sqlite3_stmt *statement = start(index, UNSCRUBBED, 1);
    if (sqlite3_step(statement) == SQLITE_ROW)
        segment = read_segment(statement, 0);
    sqlite3_reset(statement);
    mutex_unlock(&index->mutex);
    return segment;
}

attn_status index_next_user(struct index *index, uint64_t segment, int64_t *cursor,
                            struct entry_row *row, attn_error *error)
{
    mutex_lock(&index->mutex);
    sqlite3_stmt *statement = start(index, NEXT_USER, (int64_t)segment);
    sqlite3_bind_int64(statement, 2, *cursor);
    bool found = sqlite3_step(statement) == SQLITE_ROW;
    if (found) {
        read_name(statement, row);
        *cursor = sqlite3_column_int64(statement, 2);
    }
    int result = sqlite3_reset(statement);
    mutex_unlock(&index->mutex);
    TRY(explain(result, error));
    return found ? ATTN_OK : ATTN_NOT_FOUND;
}

int index_oldest_blocks(struct index *index, const char *name_prefix, struct entry_row rows[],
                        int most)
{
    int count = 0;
    mutex_lock(&index->mutex);
    sqlite3_stmt *statement = start(index, name_prefix ? OLDEST_OF : OLDEST, most);
    if (name_prefix)
        sqlite3_bind_text(statement, 2, name_prefix, -1, SQLITE_STATIC);
    while (sqlite3_step(statement) == SQLITE_ROW)
        read_name(statement, &rows[count++]);
    sqlite3_reset(statement);
    mutex_unlock(&index->mutex);
    return count;
}

static attn_status visit_cache(struct index *index, sqlite3_stmt *caches,
                               const struct index_visitor *visitor, attn_error *error)
{
    struct cache_row cache = {sqlite3_column_int64(caches, 0),
                              text_at(caches, 1),
                              text_at(caches, 2),
                              sqlite3_column_double(caches, 3),
                              sqlite3_column_double(caches, 4),
                              {MIGRATED, MIGRATED, .confirmed = true}};
    bool sound = seal_of(&cache) == sqlite3_column_int64(caches, 5) &&
                 (sqlite3_column_type(caches, 6) == SQLITE_NULL || /* of version 1 */
                  read_state(caches, 6, &cache.record, sizeof cache.record));
    TRY(explain(sound ? SQLITE_OK : SQLITE_CORRUPT, error));
    TRY(visitor->cache(visitor->context, &cache, error));
    sqlite3_stmt *segments = start(index, CACHE_SEGMENTS, cache.key);
    while (sqlite3_step(segments) == SQLITE_ROW)
        visitor->segment(visitor->context, read_segment(segments, cache.key));
    TRY(explain(sqlite3_reset(segments), error));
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

attn_status index_visit(struct index *index, const struct index_visitor *visitor, attn_error *error)
{
    sqlite3_stmt *caches = index->statements[CACHES];
    while (sqlite3_step(caches) == SQLITE_ROW)
        TRY(visit_cache(index, caches, visitor, error));
    return explain(sqlite3_reset(caches), error);
}

attn_status index_copy(struct index *index, const char *name, attn_error *error)
{
    mutex_lock(&index->mutex);
    const char *path = sqlite3_db_filename(index->db, "main");
    char *command =
        sqlite3_mprintf("VACUUM INTO '%.*q/%q'", (int)(strrchr(path, '/') - path), path, name);
    int result = command ? sqlite3_exec(index->db, command, NULL, NULL, NULL) : SQLITE_NOMEM;
    mutex_unlock(&index->mutex);
    sqlite3_free(command);
    return explain(result, error);
}

attn_status index_list_segments(struct index *index, struct segment **segments, int64_t *count,
                                attn_error *error)
{
    bool fits = true;
    mutex_lock(&index->mutex);
    sqlite3_stmt *statement = index->statements[SEGMENTS];
    for (*count = 0; fits && sqlite3_step(statement) == SQLITE_ROW;) {
        struct segment *more = reallocarray(*segments, (size_t)*count + 1, sizeof *more);
        if ((fits = more))
            (*segments = more)[(*count)++] = read_segment(statement, 0);
    }
    int result = sqlite3_reset(statement);
    mutex_unlock(&index->mutex);
    return explain(fits ? result : SQLITE_NOMEM, error);
}

int64_t index_folder_bytes(const struct index *index)
{
    return index->segment_bytes + index->file_bytes;
}
