// Folders and whole files. Messages name the path.
#pragma once

#include <stddef.h>
#include <sys/types.h>

#include "common/error.h"

// Like mkdir -p.
bool files_make_folders(const char *path, mode_t mode, Error *error);
// Like rm -rf.
void files_remove_tree(const char *path);
// Replaces the file in one step, so that a crash leaves the old contents or the new.
bool files_replace(const char *path, const void *bytes, size_t size, mode_t mode, Error *error);
// `name` in the user's cache folder: $XDG_CACHE_HOME, or ~/.cache. The caller frees it.
char *files_cache_path(const char *name);
// For a daemon with many connections: the usual soft limit is 1,024 descriptors.
void files_raise_limit(void);
