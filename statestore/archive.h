// The file that `baton cache export` writes: checkpoints with each piece once, still encoded. docs/cache.md has its
// format.
#pragma once

#include "statestore/client/copy.h"

typedef struct Archive Archive;

// The file appears under its name only when archive_finish() succeeds.
Archive *archive_create(const char *path, Error *error);
// Takes the pieces that it lacks from `source`. A failure of the source leaves the archive usable.
bool archive_add(Archive *archive, const Store__Manifest *manifest, PieceSource *source, void *context, Error *error);
bool archive_finish(Archive *archive, Error *error);

// Reads all but the pieces' contents, so a cut or foreign file is refused here.
Archive *archive_open(const char *path, Error *error);
size_t archive_count(const Archive *archive);
Store__Manifest *archive_manifest(Archive *archive, size_t index);
// A source whose context is an opened Archive. Any thread may call it.
PieceSource archive_piece;

// Takes NULL.
void archive_close(Archive *archive);
