/* The sorter's entries have one size, so a text goes in as a run of pieces with one hash. The first
 * piece begins with the text's length. */
#include "engine/bulk/load_texts.h"

#include <stdlib.h>
#include <string.h>

#include "base/fs.h"
#include "engine/access/texts.h"
#include "tiers/ssd/format/directory.h"
#include "tiers/ssd/packer.h"

enum {
    PIECE_BYTES = 24,
    LENGTH_BYTES = sizeof(uint16_t),
    BUFFER_BYTES = LENGTH_BYTES + EMBTIER_MAX_TEXT_BYTES + PIECE_BYTES,
    BUCKET_BYTES = TEXT_PAGE_BYTES / 3 * 2 /* The average, at which few need a second page. */
};

static embtier_status add_text(struct sorter *sorter, const struct text *text)
{
    for (size_t done = 0, skip = LENGTH_BYTES; skip || done < text->length; skip = 0) {
        uint8_t *entry;
        embtier_status status = sorter_add(sorter, text->hash, &entry);
        if (status != EMBTIER_OK) return status;
        uint8_t *piece = memset(entry + sizeof text->hash, 0, PIECE_BYTES);
        size_t bytes = min_u64(text->length - done, PIECE_BYTES - skip);
        memcpy(piece, &(uint16_t){(uint16_t)text->length}, skip);
        memcpy(piece + skip, text->bytes + done, bytes);
        done += bytes;
    }
    return EMBTIER_OK;
}

embtier_status load_texts_add(struct load_texts *load, const embtier_call_options *options)
{
    if (!load->ssd || options->text_count == 0) return EMBTIER_OK;
    if (!load->sorter) {
        struct path path =
            stored_path(load->table->store->directory.text, FILE_PARTIAL, fs->random());
        load->sorter =
            sorter_create(&(struct sorter_options){.path = path.text,
                                                   .entry_bytes = sizeof(uint64_t) + PIECE_BYTES,
                                                   .memory_bytes = 8 * MIB,
                                                   .last = UINT64_MAX,
                                                   .keeps = SORTER_KEEPS_ALL});
    }
    embtier_status status = load->sorter ? EMBTIER_OK : fail_memory();
    for (size_t i = 0; i < options->text_count && status == EMBTIER_OK; i++) {
        struct text text = {0};
        status = text_of_call(load->table, options, i, ssd_hash_seed(load->ssd), &text);
        if (status == EMBTIER_OK) status = add_text(load->sorter, &text);
        load->bytes += text.length + 1;
    }
    return status;
}

/* Joins the next text's pieces in buffer. At the end, the text's bytes are NULL. */
static embtier_status next_text(struct sorter *sorter, char *buffer, struct text *text_out)
{
    *text_out = (struct text){0};
    for (size_t done = 0; done < LENGTH_BYTES + text_out->length; done += PIECE_BYTES) {
        const uint8_t *entry;
        embtier_status status = sorter_peek(sorter, &entry);
        if (status != EMBTIER_OK || !entry) return status;
        memcpy(&text_out->hash, entry, sizeof text_out->hash);
        memcpy(buffer + done, entry + sizeof text_out->hash, PIECE_BYTES);
        memcpy(&text_out->length, buffer, LENGTH_BYTES);
        sorter_pop(sorter);
    }
    text_out->bytes = buffer + LENGTH_BYTES;
    return EMBTIER_OK;
}

static embtier_status pack_pages(struct packer *packer, struct text_writer *writer)
{
    embtier_status status = EMBTIER_OK;
    for (size_t page = 0; page < writer->page_count && status == EMBTIER_OK; page++)
        status = packer_add(packer,
                            &(struct ssd_record){.head.key = writer->keys[page],
                                                 .weights = writer->pages + page * TEXT_PAGE_BYTES},
                            1);
    writer->page_count = 0;
    return status;
}

/* buffers has room for two texts: each is compared with the one before it. */
static embtier_status pack_buckets(struct load_texts *load, struct packer *packer, char *buffers)
{
    struct text_writer writer = {0};
    embtier_status status = EMBTIER_OK;
    struct text last = {0}, text;
    for (size_t n = 0; status == EMBTIER_OK; n++, last = text) {
        status = next_text(load->sorter, buffers + n % 2 * BUFFER_BYTES, &text);
        if (status != EMBTIER_OK || !text.bytes) break;
        if (last.bytes && last.hash == text.hash) {
            status = texts_check_same(load->table, &last, &text);
            continue;
        }
        uint64_t bucket = text_bucket(text.hash, load->step + 1);
        if (!last.bytes || bucket != writer.bucket) {
            status = pack_pages(packer, &writer);
            if (status == EMBTIER_OK) status = text_writer_begin(&writer, bucket);
        }
        if (status == EMBTIER_OK) status = text_writer_add(&writer, &text);
    }
    if (status == EMBTIER_OK) status = pack_pages(packer, &writer);
    text_writer_free(&writer);
    return status;
}

embtier_status load_texts_write(struct load_texts *load)
{
    if (!load->sorter) return EMBTIER_OK;
    load->step = load->bytes / BUCKET_BYTES;
    char *buffers = malloc(2 * (size_t)BUFFER_BYTES);
    struct packer *packer =
        packer_create(&(struct packer_options){.table = load->ssd,
                                               .pool = &load->table->store->scratch,
                                               .kind = SEGMENT_HASHED,
                                               .last = UINT64_MAX});
    embtier_status status = buffers && packer ? pack_buckets(load, packer, buffers) : fail_memory();
    load_texts_free(load);
    if (status == EMBTIER_OK) status = packer_finish(packer, NULL, NULL);
    packer_free(packer);
    free(buffers);
    return status;
}

void load_texts_free(struct load_texts *load)
{
    sorter_free(load->sorter);
    load->sorter = NULL;
}
