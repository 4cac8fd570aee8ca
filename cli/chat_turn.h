// One exchange of `baton chat`: sends the conversation to a router, and prints the reply as it comes.
#pragma once

#include <stdio.h>

#include "cli/http.h"

// `request` has the URL, the key and the way to cancel; `body` is a chat completion request, to whose messages the
// reply is added. A cancelled reply is kept as far as it got. Content goes to standard output, the rest to standard
// error.
bool chat_turn(HttpRequest request, json_object *body, Error *error);
json_object *chat_message(const char *role, const char *content);
// Prints untrusted text with its lines and tabs, but with no other control character.
void chat_print(const char *text, bool dim, FILE *stream);
