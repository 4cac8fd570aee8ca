#include "statestore/tables/database.h"

#include "common/memory.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <lmdb.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

enum { PAGE_BYTES = 4096, MAX_READERS = 512, GROWTH_BYTES = 64 << 10, UNWRITTEN_TAIL_BYTES = 256 << 10 };

struct Database {
    char *path;
    const char *const *table_names;
    bool read_only;
    MDB_env *env;
    MDB_dbi meta, tables[DATABASE_MAX_TABLES];
    uint64_t limit;
    pthread_rwlock_t mapping; // transactions share it; a change of the map's size takes it whole
};

static const MDB_val counters_key = {sizeof "counters" - 1, "counters"};

static bool report(const Database *database, int status, Error *error) {
    if (status == MDB_MAP_FULL)
        return error_set(error, ERROR_LIMIT, "no room in %s: it has reached its size limit", database->path);
    if (status == EIO) // which is also what LMDB makes of a write that a full disk cut short
        return error_set(error, ERROR_SYSTEM, "cannot write %s: its disk is full or failing", database->path);
    if (status == MDB_INVALID || status == MDB_CORRUPTED || status == MDB_PAGE_NOTFOUND ||
        status == MDB_VERSION_MISMATCH)
        return error_set(error, ERROR_CORRUPT, "%s is damaged (%s): restore it, or delete it to start empty",
                         database->path, mdb_strerror(status));
    return status == 0 || error_set(error, ERROR_SYSTEM, "%s: %s", database->path, mdb_strerror(status));
}

uint64_t database_file_bytes(const Database *database) {
    struct stat file;
    return stat(database->path, &file) == 0 ? (uint64_t)file.st_size : 0;
}

// Reading a page that a cut file has lost would be a SIGBUS. A whole file may end a few free pages early, too.
static bool check_length(Database *database, Error *error) {
    MDB_envinfo info;
    MDB_stat pages;
    mdb_env_info(database->env, &info);
    mdb_env_stat(database->env, &pages);
    uint64_t expected = (info.me_last_pgno + 1) * pages.ms_psize, actual = database_file_bytes(database);
    if (actual + UNWRITTEN_TAIL_BYTES < expected || actual < expected - expected / 4)
        return error_set(error, ERROR_CORRUPT, "%s is cut short: restore it, or delete it to start empty",
                         database->path);
    return actual >= expected || database->read_only ||
           report(database, truncate(database->path, (off_t)expected) == 0 ? 0 : errno, error);
}

static int open_tables(Database *database) {
    MDB_txn *txn;
    int status = mdb_txn_begin(database->env, NULL, database->read_only ? MDB_RDONLY : 0, &txn);
    if (status != 0)
        return status;
    unsigned flags = database->read_only ? 0 : MDB_CREATE;
    status = mdb_dbi_open(txn, "meta", flags, &database->meta);
    for (int i = 0; status == 0 && database->table_names[i]; i++)
        status = mdb_dbi_open(txn, database->table_names[i], flags, &database->tables[i]);
    if (status == 0)
        return mdb_txn_commit(txn);
    mdb_txn_abort(txn);
    return status;
}

// LMDB would make its lock file sparse and write it through a map, which on a full disk is a SIGBUS.
static int allocate_lock(const Database *database) {
    enum { SLOT_BYTES = 64, HEADER_SLOTS = 2 };
    char *path = string_format("%s-lock", database->path);
    int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    free(path);
    if (file < 0)
        return 0; // LMDB says why, or reads without one
    int status = posix_fallocate(file, 0, (off_t)(MAX_READERS + HEADER_SLOTS) * SLOT_BYTES);
    close(file);
    return status;
}

static bool open_file(Database *database, Error *error) {
    unsigned flags = MDB_NOSUBDIR | MDB_NOTLS | MDB_NOMETASYNC | (database->read_only ? MDB_RDONLY : 0);
    return report(database, allocate_lock(database), error) &&
           report(database, mdb_env_create(&database->env), error) &&
           report(database, mdb_env_set_maxdbs(database->env, DATABASE_MAX_TABLES + 1), error) &&
           report(database, mdb_env_set_maxreaders(database->env, MAX_READERS), error) &&
           report(database, mdb_env_open(database->env, database->path, flags, 0600), error) &&
           check_length(database, error) && report(database, open_tables(database), error);
}

Database *database_open(const char *path, const char *const *tables, bool read_only, Error *error) {
    Database *database = memory_alloc(1, sizeof *database);
    *database = (Database){.path = string_copy(path),
                           .table_names = tables,
                           .read_only = read_only,
                           .mapping = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP};
    if (open_file(database, error))
        return database;
    database_close(database);
    return NULL;
}

void database_close(Database *database) {
    if (!database)
        return;
    mdb_env_close(database->env);
    free(database->path);
    free(database);
}

// To the limit, or to `extra` bytes past what is in use if that is more.
static int remap(Database *database, uint64_t extra) {
    pthread_rwlock_wrlock(&database->mapping);
    MDB_envinfo info;
    MDB_stat pages;
    mdb_env_info(database->env, &info);
    mdb_env_stat(database->env, &pages);
    uint64_t size = (info.me_last_pgno + 1) * pages.ms_psize + extra;
    size = size > database->limit ? size : database->limit;
    int status = mdb_env_set_mapsize(database->env, size / pages.ms_psize * pages.ms_psize);
    pthread_rwlock_unlock(&database->mapping);
    return status;
}

bool database_set_limit(Database *database, uint64_t file_bytes, Error *error) {
    database->limit = file_bytes;
    return report(database, remap(database, 0), error);
}

bool database_compact(Database *database, Error *error) {
    char *copy = string_format("%s-new", database->path), *lock = string_format("%s-lock", database->path);
    int file = open(copy, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    int status = file < 0 ? errno : mdb_env_copyfd2(database->env, file, MDB_CP_COMPACT);
    // The lock file describes the old file, and a reader in another process may still have it open.
    if (status == 0 && (fsync(file) != 0 || unlink(lock) != 0 || rename(copy, database->path) != 0))
        status = errno;
    close(file);
    unlink(copy);
    free(copy);
    free(lock);
    if (status != 0)
        return error_set(error, ERROR_LIMIT, "cannot shrink %s: %s", database->path, mdb_strerror(status));
    mdb_env_close(database->env);
    return open_file(database, error) && report(database, remap(database, 0), error);
}

// False for a failure, which is kept, and for a row that is absent.
static bool note(Txn *txn, int status) {
    if (status != MDB_NOTFOUND)
        txn->status = status;
    return status == 0;
}

static void begin(Database *database, unsigned flags, Txn *txn) {
    pthread_rwlock_rdlock(&database->mapping);
    *txn = (Txn){database};
    MDB_val key = counters_key, value;
    if (note(txn, mdb_txn_begin(database->env, NULL, flags, &txn->handle)) &&
        note(txn, mdb_get(txn->handle, database->meta, &key, &value)))
        memcpy(txn->counters, value.mv_data,
               value.mv_size < sizeof txn->counters ? value.mv_size : sizeof txn->counters);
}

void database_read(Database *database, Txn *txn) {
    begin(database, MDB_RDONLY, txn);
}

bool database_read_end(Txn *txn, Error *error) {
    mdb_txn_abort(txn->handle);
    pthread_rwlock_unlock(&txn->database->mapping);
    return report(txn->database, txn->status, error);
}

static int try_write(Database *database, Change *change, void *context) {
    Txn txn;
    begin(database, 0, &txn);
    change(&txn, context);
    MDB_val key = counters_key, value = {sizeof txn.counters, txn.counters};
    if (txn.status == 0 && note(&txn, mdb_put(txn.handle, database->meta, &key, &value, 0)))
        txn.status = mdb_txn_commit(txn.handle);
    else
        mdb_txn_abort(txn.handle);
    if (txn.status == MDB_MAP_FULL) // a reader that was killed keeps freed pages from being used again
        mdb_reader_check(database->env, NULL);
    pthread_rwlock_unlock(&database->mapping);
    return txn.status;
}

bool database_write(Database *database, Change *change, void *context, bool may_grow, Error *error) {
    if (database->read_only)
        return error_set(error, ERROR_INVALID, "%s is open only for reading", database->path);
    int status = try_write(database, change, context);
    if (status != MDB_MAP_FULL || !may_grow)
        return report(database, status, error);
    for (uint64_t extra = GROWTH_BYTES; status == MDB_MAP_FULL; extra *= 2)
        if ((status = remap(database, extra)) == 0)
            status = try_write(database, change, context);
    return report(database, remap(database, 0), error) && report(database, status, error);
}

bool database_sync(Database *database, Error *error) {
    return report(database, mdb_env_sync(database->env, 1), error);
}

static MDB_val *as_value(Bytes bytes, MDB_val *value) {
    *value = (MDB_val){bytes.size, (void *)bytes.data};
    return value;
}

Bytes txn_get(Txn *txn, int table, Bytes key) {
    MDB_val name, value;
    if (txn->status || !note(txn, mdb_get(txn->handle, txn->database->tables[table], as_value(key, &name), &value)))
        return (Bytes){0};
    return (Bytes){value.mv_data, value.mv_size};
}

bool txn_get_struct(Txn *txn, int table, Bytes key, void *value, size_t size) {
    Bytes row = txn_get(txn, table, key);
    if (!row.data || row.size != size)
        return false;
    memcpy(value, row.data, size);
    return true;
}

static uint8_t *reserve(Txn *txn, int table, Bytes key, size_t size) {
    MDB_val name, value = {size};
    if (txn->status ||
        !note(txn, mdb_put(txn->handle, txn->database->tables[table], as_value(key, &name), &value, MDB_RESERVE)))
        return NULL;
    return value.mv_data;
}

void txn_put(Txn *txn, int table, Bytes key, Bytes value) {
    uint8_t *row = reserve(txn, table, key, value.size);
    if (row && value.size)
        memcpy(row, value.data, value.size);
}

void txn_delete(Txn *txn, int table, Bytes key) {
    MDB_val name;
    if (!txn->status)
        note(txn, mdb_del(txn->handle, txn->database->tables[table], as_value(key, &name), NULL));
}

void txn_clear(Txn *txn, int table) {
    if (!txn->status)
        note(txn, mdb_drop(txn->handle, txn->database->tables[table], 0));
}

uint64_t txn_count(Txn *txn, int table) {
    MDB_stat stat;
    return !txn->status && note(txn, mdb_stat(txn->handle, txn->database->tables[table], &stat)) ? stat.ms_entries : 0;
}

void txn_put_message(Txn *txn, int table, Bytes key, const void *message) {
    size_t size = protobuf_c_message_get_packed_size(message);
    uint8_t *row = reserve(txn, table, key, size + sizeof(uint64_t));
    if (!row)
        return;
    protobuf_c_message_pack(message, row);
    uint64_t check = XXH3_64bits(row, size);
    memcpy(row + size, &check, sizeof check);
}

void *row_message(Bytes row, const ProtobufCMessageDescriptor *descriptor) {
    if (!row.data || row.size < sizeof(uint64_t))
        return NULL;
    size_t size = row.size - sizeof(uint64_t);
    uint64_t check = XXH3_64bits(row.data, size);
    if (memcmp((const uint8_t *)row.data + size, &check, sizeof check) != 0)
        return NULL;
    return protobuf_c_message_unpack(descriptor, NULL, size, row.data);
}

Walk walk_after(int table, Bytes key) {
    Walk walk = {table, key.size < DATABASE_MAX_KEY ? key.size : DATABASE_MAX_KEY};
    if (walk.key_size)
        memcpy(walk.key, key.data, walk.key_size);
    return walk;
}

bool txn_next(Txn *txn, Walk *walk) {
    MDB_cursor *cursor;
    if (txn->status || !note(txn, mdb_cursor_open(txn->handle, txn->database->tables[walk->table], &cursor)))
        return false;
    walk->key[walk->key_size] = 0; // the first key that sorts after it
    MDB_val key = {walk->key_size + 1, walk->key}, value;
    bool found = note(txn, mdb_cursor_get(cursor, &key, &value, MDB_SET_RANGE));
    mdb_cursor_close(cursor);
    // Were a damaged key to sort out of place, the walk would never end.
    if (found && (key.mv_size > DATABASE_MAX_KEY ||
                  memcmp(key.mv_data, walk->key, key.mv_size < walk->key_size ? key.mv_size : walk->key_size) < 0))
        return note(txn, MDB_CORRUPTED);
    if (found) {
        *walk = walk_after(walk->table, (Bytes){key.mv_data, key.mv_size});
        walk->value = (Bytes){value.mv_data, value.mv_size};
    }
    return found;
}

typedef struct {
    uint64_t number; // big-endian
    Key key;
} IndexKey;

void txn_index_add(Txn *txn, int table, uint64_t number, const Key *key) {
    IndexKey entry = {htobe64(number), *key};
    txn_put(txn, table, BYTES_OF(&entry), (Bytes){0});
}

void txn_index_delete(Txn *txn, int table, uint64_t number, const Key *key) {
    IndexKey entry = {htobe64(number), *key};
    txn_delete(txn, table, BYTES_OF(&entry));
}

static bool index_first(Txn *txn, Walk *walk, uint64_t limit, Key *key) {
    if (!txn_next(txn, walk))
        return false;
    IndexKey entry;
    memcpy(&entry, walk->key, sizeof entry);
    *key = entry.key;
    return be64toh(entry.number) < limit;
}

bool txn_index_first(Txn *txn, int table, uint64_t limit, Key *key) {
    return index_first(txn, &(Walk){table}, limit, key);
}

bool txn_index_pop(Txn *txn, int table, uint64_t limit, Key *key) {
    Walk walk = {table};
    if (!index_first(txn, &walk, limit, key))
        return false;
    txn_delete(txn, table, walk_key(&walk));
    return true;
}

// Small rows share pages that are about two thirds full. Large ones get whole pages, after a 16-byte header.
uint64_t row_cost(size_t value_size) {
    enum { ENTRY_BYTES = 80, MAX_SHARED_BYTES = 1980, PAGE_HEADER_BYTES = 16 };
    if (value_size <= MAX_SHARED_BYTES)
        return ENTRY_BYTES + value_size * 3 / 2;
    return ENTRY_BYTES + (value_size + PAGE_HEADER_BYTES + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
}
