/* Encoding and decoding buckets of texts. A bucket is its length in bytes, and then each text after
 * its own length: one byte, or LONG_TEXT and two bytes. */
#include "tiers/ssd/format/text_pages.h"

#include <stdlib.h>
#include <string.h>

enum { LONG_TEXT = 255 };
_Static_assert(EMBTIER_MAX_TEXT_BYTES <= UINT16_MAX, "a text's length must fit two bytes");

static size_t bucket_bytes(const uint8_t *first_page)
{
    uint32_t bytes;
    memcpy(&bytes, first_page, sizeof bytes);
    return sizeof bytes + bytes;
}

size_t text_page_count(const uint8_t *first_page)
{
    return divide_up(bucket_bytes(first_page), TEXT_PAGE_BYTES);
}

struct text_cursor text_cursor_of(const uint8_t *pages, size_t page_count)
{
    if (page_count == 0) return (struct text_cursor){0};
    return (struct text_cursor){pages + sizeof(uint32_t),
                                pages + min_u64(bucket_bytes(pages), page_count * TEXT_PAGE_BYTES)};
}

bool text_cursor_next(struct text_cursor *cursor, struct text *text_out)
{
    const uint8_t *at = cursor->at;
    if (at == cursor->end) return false;
    size_t length = *at++;
    if (length == LONG_TEXT) {
        if (cursor->end - at < 2) return false;
        length = at[0] | (size_t)at[1] << 8;
        at += 2;
    }
    if (length > (size_t)(cursor->end - at)) return false;
    text_out->bytes = (const char *)at;
    text_out->length = length;
    cursor->at = at + length;
    return true;
}

/* Gives the last bucket the zeroed pages that it needs for that many bytes. */
static embtier_status extend_bucket(struct text_writer *writer, size_t bytes)
{
    size_t needed = writer->first_page + divide_up(bytes, TEXT_PAGE_BYTES);
    if (needed > writer->capacity) {
        int64_t *keys = realloc(writer->keys, 2 * needed * sizeof *keys);
        if (keys) writer->keys = keys;
        uint8_t *pages = keys ? realloc(writer->pages, 2 * needed * TEXT_PAGE_BYTES) : NULL;
        if (!pages) return fail_memory();
        writer->pages = pages;
        writer->capacity = 2 * needed;
    }
    for (size_t page; (page = writer->page_count) < needed; writer->page_count++) {
        writer->keys[page] = text_page_key(writer->bucket, page - writer->first_page);
        memset(writer->pages + page * TEXT_PAGE_BYTES, 0, TEXT_PAGE_BYTES);
    }
    writer->bytes = bytes;
    return EMBTIER_OK;
}

embtier_status text_writer_begin(struct text_writer *writer, uint64_t bucket)
{
    writer->bucket = bucket;
    writer->first_page = writer->page_count;
    return extend_bucket(writer, sizeof(uint32_t));
}

embtier_status text_writer_add(struct text_writer *writer, const struct text *text)
{
    const uint8_t prefix[] = {(uint8_t)min_u64(text->length, LONG_TEXT), (uint8_t)text->length,
                              (uint8_t)(text->length >> 8)};
    size_t start = writer->bytes, prefix_bytes = text->length < LONG_TEXT ? 1 : sizeof prefix;
    embtier_status status = extend_bucket(writer, start + prefix_bytes + text->length);
    if (status != EMBTIER_OK) return status;
    uint8_t *bucket = writer->pages + writer->first_page * TEXT_PAGE_BYTES;
    memcpy(bucket, &(uint32_t){(uint32_t)(writer->bytes - sizeof(uint32_t))}, sizeof(uint32_t));
    memcpy(bucket + start, prefix, prefix_bytes);
    memcpy(bucket + start + prefix_bytes, text->bytes, text->length);
    return EMBTIER_OK;
}

void text_writer_free(struct text_writer *writer)
{
    free(writer->keys);
    free(writer->pages);
    *writer = (struct text_writer){0};
}
