/* Making the calls on versions on a real store and on its model. */
#include "compare.h"
#include "mirror.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- The model's list ---- */

const struct model_version *model_find_version(const struct model_version *list, const char *name)
{
    while (list && strcmp(list->name, name) != 0) list = list->newer;
    return list;
}

static void remove_first(struct model_version **link)
{
    struct model_version *version = *link;
    *link = version->newer;
    model_free(version->state);
    free(version);
}

static void remove_named(struct model_version **link, const char *name)
{
    while (*link && strcmp((*link)->name, name) != 0) link = &(*link)->newer;
    if (*link) remove_first(link);
}

static void append(struct model_version **link, const char *name, const struct model *state,
                   bool temporary)
{
    while (*link) link = &(*link)->newer;
    *link = model_allocate(1, sizeof **link);
    (void)snprintf((*link)->name, sizeof(*link)->name, "%s", name);
    (*link)->state = model_clone(state);
    (*link)->temporary = temporary;
}

static void set_list(struct model_version **list, const struct model_version *from)
{
    while (*list) remove_first(list);
    for (; from; from = from->newer) append(list, from->name, from->state, from->temporary);
}

void mirror_versions_set(struct mirror_versions *versions, const struct mirror_versions *from)
{
    set_list(&versions->known, from ? from->known : NULL);
    set_list(&versions->attempted, from ? from->attempted : NULL);
    versions->has_attempt = from && from->has_attempt;
}

void mirror_versions_end_temporary(struct mirror_versions *versions)
{
    struct model_version **lists[] = {&versions->known, &versions->attempted};
    for (size_t i = 0; i < 2; i++) {
        for (struct model_version **link = lists[i]; *link;) {
            if ((*link)->temporary)
                remove_first(link);
            else
                link = &(*link)->newer;
        }
    }
}

/* Returns a copy of the list, for a call to change. */
static struct model_version **begin_attempt(struct mirror *mirror)
{
    set_list(&mirror->versions.attempted, mirror->versions.known);
    mirror->versions.has_attempt = true;
    return &mirror->versions.attempted;
}

void mirror_end_attempt(struct mirror *mirror, bool happened)
{
    if (happened) set_list(&mirror->versions.known, mirror->versions.attempted);
    set_list(&mirror->versions.attempted, NULL);
    mirror->versions.has_attempt = false;
}

/* ---- Comparing ---- */

struct listing {
    const struct model_version *next;
    const char *wrong;
};

static void compare_listed(void *context, const embtier_version_info *info)
{
    struct listing *listing = context;
    const struct model_version *expected = listing->next;
    if (listing->wrong) return;
    if (!expected || strcmp(info->name, expected->name) != 0 ||
        info->temporary != expected->temporary)
        listing->wrong = model_differs("the %s version '%s' is listed in place of '%s'",
                                       info->temporary ? "temporary" : "permanent", info->name,
                                       expected ? expected->name : "");
    else
        listing->next = expected->newer;
}

embtier_status mirror_open_version(const struct mirror *mirror, const char *name,
                                   embtier_store **store_out)
{
    embtier_store_options options;
    embtier_store_options_init(&options, sizeof options);
    options.path = mirror->options.path;
    options.version = name;
    options.dram_bytes = EMBTIER_MIN_DRAM_BYTES;
    options.threads = 1;
    options.background = false;
    options.io_path = mirror->options.io_path;
    return embtier_open(&options, store_out);
}

static const char *compare_versions(const struct mirror *mirror, const struct model_version *list)
{
    struct listing listing = {.next = list};
    if (embtier_list_versions(mirror->store, compare_listed, &listing) != EMBTIER_OK)
        return model_differs("list_versions failed: %s", embtier_last_error());
    if (listing.wrong) return listing.wrong;
    if (listing.next) return model_differs("version '%s' is not listed", listing.next->name);
    for (; list; list = list->newer) {
        embtier_store *store = NULL;
        char wrong[1000] = "";
        const char *cause = mirror_open_version(mirror, list->name, &store) == EMBTIER_OK
                                ? model_compare(list->state, store)
                                : embtier_last_error();
        if (cause) (void)snprintf(wrong, sizeof wrong, "%s", cause);
        embtier_abandon(store);
        if (cause) return model_differs("version '%s': %s", list->name, wrong);
    }
    return NULL;
}

embtier_status mirror_check_versions(struct mirror *mirror)
{
    bool happened =
        mirror->versions.has_attempt && !compare_versions(mirror, mirror->versions.attempted);
    mirror_end_attempt(mirror, happened);
    return mirror_judge(mirror, happened ? NULL : compare_versions(mirror, mirror->versions.known));
}

/* ---- The calls ---- */

static embtier_status end_call(struct mirror *mirror, embtier_status status)
{
    if (status == EMBTIER_OK) mirror_end_attempt(mirror, true);
    return status;
}

embtier_status mirror_tag(struct mirror *mirror, const char *name,
                          const embtier_tag_options *options)
{
    embtier_tag_options defaults;
    embtier_tag_options_init(&defaults, sizeof defaults);
    const embtier_tag_options *chosen = options ? options : &defaults;
    struct model *state = model_clone(mirror->live);
    if (chosen->meta || !chosen->commit) model_set_meta(state, chosen->meta, chosen->meta_bytes);
    struct model_version **list = begin_attempt(mirror);
    remove_named(list, name);
    append(list, name, chosen->before ? mirror->committed : state, chosen->temporary);

    uint64_t before = mirror_commit_number(mirror);
    embtier_status status = end_call(mirror, embtier_tag(mirror->store, name, options));
    if (chosen->commit) return mirror_settle(mirror, state, before, status);
    model_free(state);
    return status;
}

embtier_status mirror_keep_version(struct mirror *mirror, const char *name)
{
    for (struct model_version *version = *begin_attempt(mirror); version; version = version->newer)
        version->temporary &= strcmp(version->name, name) != 0;
    return end_call(mirror, embtier_keep_version(mirror->store, name));
}

embtier_status mirror_untag(struct mirror *mirror, const char *name)
{
    remove_named(begin_attempt(mirror), name);
    return end_call(mirror, embtier_untag(mirror->store, name));
}

static bool is_chosen(const char *name, const char *const *tables, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (strcmp(tables[i], name) == 0) return true;
    return count == 0;
}

/* The tables that stay keep their order, and those that return come after them. */
static struct model *rolled_back(const struct model *live, const struct model *version,
                                 const char *const *tables, size_t count)
{
    struct model *state = model_new();
    const struct model *with_meta = count ? live : version;
    model_set_meta(state, with_meta->meta, with_meta->meta_bytes);
    for (size_t t = 0; t < live->table_count; t++) {
        const struct model_table *now = live->tables[t];
        const struct model_table *then = model_find(version, now->spec.name);
        if (!is_chosen(now->spec.name, tables, count))
            model_add_clone(state, now);
        else if (then && model_same_options(&then->spec, &now->spec))
            model_add_clone(state, then);
    }
    for (size_t t = 0; t < version->table_count; t++) {
        const char *name = version->tables[t]->spec.name;
        if (is_chosen(name, tables, count) && !model_find(state, name))
            model_add_clone(state, version->tables[t]);
    }
    return state;
}

embtier_status mirror_rollback(struct mirror *mirror, const char *name, const char *const *tables,
                               size_t table_count)
{
    const struct model *version = model_find_version(mirror->versions.known, name)->state;
    struct model *state = rolled_back(mirror->live, version, tables, table_count);
    uint64_t before = mirror_commit_number(mirror);
    embtier_status status = embtier_rollback(mirror->store, name, tables, table_count);
    if (status == EMBTIER_OK) {
        model_free(mirror->live);
        mirror->live = model_clone(state);
    }
    mirror_settle(mirror, state, before, status);
    if (status != EMBTIER_OK || mirror_commit_number(mirror) > before) return status;
    return mirror_judge(mirror, model_differs("a rollback stayed at commit %" PRIu64, before));
}

embtier_status mirror_publish(struct mirror *mirror, const char *path, const struct model *build,
                              const embtier_publish_options *options)
{
    const char **names = model_allocate(build->table_count + 1, sizeof *names);
    size_t count = 0;
    for (size_t t = 0; t < build->table_count; t++) names[t] = build->tables[t]->spec.name;
    for (size_t t = 0; t < mirror->live->table_count; t++)
        if (!model_find(build, mirror->live->tables[t]->spec.name)) count = build->table_count;
    struct model *state = rolled_back(mirror->live, build, names, count);
    free(names);
    struct model_version **list = begin_attempt(mirror);
    /* The retry of a publish that took effect leaves the version that the first try made. */
    if (!mirror->publish_failed || model_compare(state, mirror->store)) {
        remove_named(list, EMBTIER_PREVIOUS_VERSION);
        append(list, EMBTIER_PREVIOUS_VERSION, mirror->committed, false);
    }

    uint64_t before = mirror_commit_number(mirror);
    embtier_status status = end_call(mirror, embtier_publish(mirror->store, path, options));
    mirror->publish_failed = status != EMBTIER_OK;
    if (status == EMBTIER_OK) {
        model_free(mirror->live);
        mirror->live = model_clone(state);
    }
    return mirror_settle(mirror, state, before, status);
}
