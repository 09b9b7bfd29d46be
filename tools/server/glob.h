/* Redis's patterns, for SCAN's MATCH. fnmatch will not do, because a key may hold any byte. */
#ifndef EMBTIER_SERVER_GLOB_H
#define EMBTIER_SERVER_GLOB_H

#include "resp.h"

/* '*' matches any bytes, '?' one byte, and "[a-c]" or "[^a-c]" one byte of a set. A backslash makes
 * the next byte literal. It takes at most pattern.bytes * text.bytes steps. */
bool glob_matches(struct word pattern, struct word text);

/* Returns bytes with which every match must begin. */
struct word glob_prefix(struct word pattern);

#endif
