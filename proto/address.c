#include "proto/address.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>

enum { SCHEME_BYTES = sizeof "tcp://" - 1 };

static bool is_ipc(const char *url) {
    return strncmp(url, "ipc://", SCHEME_BYTES) == 0;
}

static bool is_local(const char *url) {
    return is_ipc(url) || strncmp(url, "inproc://", strlen("inproc://")) == 0;
}

bool address_check(const char *url, Error *error) {
    size_t length = strlen(url), max_path = sizeof((struct sockaddr_un){0}.sun_path) - 1;
    if (is_local(url) && length > SCHEME_BYTES)
        return length - SCHEME_BYTES <= max_path ||
               error_set(error, ERROR_INVALID, "the path of %s is over the %zu bytes that a socket's can have", url,
                         max_path);
    if (strncmp(url, "tcp://", SCHEME_BYTES) == 0 && length < URL_BYTES) {
        const char *port = strrchr(url, ':') + 1;
        if (*port && port[strspn(port, "0123456789")] == 0 && strtol(port, NULL, 10) <= UINT16_MAX)
            return true;
    }
    return error_set(error, ERROR_INVALID, "\"%s\" is not a daemon's URL: write tcp://HOST:PORT or ipc://PATH", url);
}

// `url` is a checked tcp URL.
static struct addrinfo *look_up(const char *url) {
    const char *start = url + SCHEME_BYTES, *end = strrchr(url, ':');
    int brackets = *start == '[' && end[-1] == ']';
    char host[URL_BYTES];
    (void)snprintf(host, sizeof host, "%.*s", (int)(end - start) - 2 * brackets, start + brackets);
    struct addrinfo *found;
    return getaddrinfo(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found) == 0 ? found : NULL;
}

static bool is_loopback(const struct addrinfo *entry) {
    if (entry->ai_family == AF_INET)
        return ntohl(((const struct sockaddr_in *)entry->ai_addr)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)entry->ai_addr)->sin6_addr);
}

bool address_is_private(const char *url) {
    if (is_local(url))
        return true;
    struct addrinfo *found = look_up(url);
    if (!found)
        return false;
    bool all = true;
    for (const struct addrinfo *entry = found; entry; entry = entry->ai_next)
        all = all && is_loopback(entry);
    freeaddrinfo(found);
    return all;
}

static int list_family(const struct addrinfo *entry, int family, const char *port, Url *urls, int capacity) {
    int count = 0;
    for (; entry && count < capacity; entry = entry->ai_next) {
        char host[INET6_ADDRSTRLEN];
        if (entry->ai_family == family &&
            getnameinfo(entry->ai_addr, entry->ai_addrlen, host, sizeof host, NULL, 0, NI_NUMERICHOST) == 0)
            (void)snprintf(urls[count++].text, URL_BYTES, family == AF_INET ? "tcp://%s%s" : "tcp://[%s]%s", host,
                           port);
    }
    return count;
}

int address_resolve(const char *url, Url *urls, int capacity) {
    if (is_local(url))
        return capacity > 0 && snprintf(urls->text, URL_BYTES, "%s", url) > 0;
    struct addrinfo *found = look_up(url);
    if (!found)
        return 0;
    int count = list_family(found, AF_INET, strrchr(url, ':'), urls, capacity);
    if (count == 0)
        count = list_family(found, AF_INET6, strrchr(url, ':'), urls, capacity);
    freeaddrinfo(found);
    return count;
}
