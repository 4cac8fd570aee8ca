// A store's directory: its format's version, the lock that admits one writer, and its two databases.
#pragma once

#include "statestore/tables/database.h"

typedef enum {
    DIRECTORY_CREATE, // to write, making it if need be
    DIRECTORY_WRITE,
    DIRECTORY_READ, // also beside a running store; not for lookups
} DirectoryAccess;

typedef struct {
    int descriptor;
    Database *checkpoints, *responses;
} Directory;

// A directory of an unknown format is refused untouched. Close it after a failure too.
bool directory_open(Directory *directory, const char *path, DirectoryAccess access, Error *error);
void directory_close(Directory *directory);
// What the checkpoints' file could grow to, leaving a little of the disk for deletions and responses.
uint64_t directory_room(const Directory *directory);
