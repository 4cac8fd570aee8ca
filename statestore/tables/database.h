// One LMDB file: its tables, its counters and its transactions. Any thread may use a Database; a thread has one
// transaction at a time, and never holds it while it waits for the network.
//
// A transaction remembers its first failure. From then on reads find nothing and writes do nothing, so the code in
// between needs no checks, and the failure is reported when the transaction ends.
#pragma once

#include "common/array.h"
#include "proto/key.h"

#include <protobuf-c/protobuf-c.h>

enum { DATABASE_MAX_TABLES = 16, DATABASE_COUNTERS = 32, DATABASE_MAX_KEY = 64 };

typedef struct Database Database;
typedef ARRAY(Key) KeyList;

typedef struct {
    const void *data; // NULL for a row that is absent
    size_t size;
} Bytes;

#define BYTES_OF(pointer) ((Bytes){(pointer), sizeof *(pointer)})

typedef struct {
    Database *database;
    struct MDB_txn *handle;
    int status;
    uint64_t counters[DATABASE_COUNTERS]; // a write transaction saves them
} Txn;

// `tables` ends with NULL, and a table's number is its place there.
Database *database_open(const char *path, const char *const *tables, bool read_only, Error *error);
void database_close(Database *database);
// Only a write that may grow takes the file past this.
bool database_set_limit(Database *database, uint64_t file_bytes, Error *error);
uint64_t database_file_bytes(const Database *database);
// Rewrites the file without its free pages. No transaction may be open. After ERROR_LIMIT all is as it was.
bool database_compact(Database *database, Error *error);

// What a transaction returns lasts until its end, or its next write.
void database_read(Database *database, Txn *txn);
bool database_read_end(Txn *txn, Error *error);

// Runs `change`, perhaps again, all or nothing. A file at its limit is ERROR_LIMIT.
// Deleting takes room too, so what frees room may grow the file by what it needs.
typedef void Change(Txn *txn, void *context);
bool database_write(Database *database, Change *change, void *context, bool may_grow, Error *error);
// A write survives the end of the process at once, and a loss of power after this or the next write.
bool database_sync(Database *database, Error *error);

Bytes txn_get(Txn *txn, int table, Bytes key);
// False unless the row is there with exactly this size.
bool txn_get_struct(Txn *txn, int table, Bytes key, void *value, size_t size);
void txn_put(Txn *txn, int table, Bytes key, Bytes value);
void txn_delete(Txn *txn, int table, Bytes key);
void txn_clear(Txn *txn, int table);
uint64_t txn_count(Txn *txn, int table);

// Rows that hold a protobuf message and its checksum. The reader frees; NULL means absent or damaged.
void txn_put_message(Txn *txn, int table, Bytes key, const void *message);
void *row_message(Bytes row, const ProtobufCMessageDescriptor *descriptor);

// Visits rows in key order, and lets the table change meanwhile: `for (Walk walk = {table}; txn_next(txn, &walk);)`.
// With a key set, it starts after that key.
typedef struct {
    int table;
    size_t key_size;
    uint8_t key[DATABASE_MAX_KEY + 1];
    Bytes value;
} Walk;

Walk walk_after(int table, Bytes key);
bool txn_next(Txn *txn, Walk *walk);

static inline Bytes walk_key(const Walk *walk) {
    return (Bytes){walk->key, walk->key_size};
}

// An index is a table of (number, key) with no values, which sorts by the number.
void txn_index_add(Txn *txn, int table, uint64_t number, const Key *key);
void txn_index_delete(Txn *txn, int table, uint64_t number, const Key *key);
// Whether the lowest number is under `limit`; if so, gives its key.
bool txn_index_first(Txn *txn, int table, uint64_t limit, Key *key);
// Takes out the first entry, likewise.
bool txn_index_pop(Txn *txn, int table, uint64_t limit, Key *key);

// About how much of the file a row of this size takes.
uint64_t row_cost(size_t value_size);
