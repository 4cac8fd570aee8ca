// Models named hf:OWNER/REPO[:FILE]. They are kept in Hugging Face's own cache layout, so either tool finds what the
// other fetched. HF_TOKEN, HF_ENDPOINT, HF_HOME and HF_HUB_CACHE mean what they mean there.
#pragma once

#include "common/error.h"

#define HUB_PREFIX "hf:"

// The path to open for a model's name, which the caller frees: a copy of the name, unless it starts with "hf:". Without
// `update`, what is in the cache is used as it is, so that a restart neither needs the network nor changes the weights;
// and safetensors whose config shows that Baton cannot run them are refused before they are fetched.
char *hub_resolve(const char *name, bool update, Error *error);
