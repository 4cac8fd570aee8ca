// Which nodes there are. A URL stands for every address that its host name has, so that a fleet behind one DNS name
// grows and shrinks without a restart. Belongs to the loop's thread.
#pragma once

#include "router/link.h"

typedef struct Roster Roster;
typedef ARRAY(Link *) LinkList;

// Fails only on a malformed URL. Both arguments must outlive the roster.
Roster *roster_open(const LinkOwner *owner, const StringList *urls, Error *error);
// Once the loop has ended.
void roster_close(Roster *roster);

// In the order found. A link leaves only while it is down, and never during one of its owner's handlers.
const LinkList *roster_links(const Roster *roster);
