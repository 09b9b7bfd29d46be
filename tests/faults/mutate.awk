# Copies one source file of the library, with a switch on each sync and each check of a read that a
# write may have overtaken. The environment variable MUTANT names the one to take out: see mutation.sh.
# With -v list=1 it prints the switches instead, each with the kind of test that must notice.

function switch_for(kind) {
    if (list) print kind, name ":" FNR
    return "is_removed(\"" name ":" FNR "\")"
}

function weaken(text, operator,    at) {
    at = index($0, text)
    if (at) $0 = substr($0, 1, at - 1) operator switch_for("race") (operator ? " && " : " || ") substr($0, at)
}

FNR == 1 && !list {
    print "_Bool is_removed(const char *site);"
    print "#define SYNC_UNLESS(removed, sync, ...) ((removed) ? 0 : sync(__VA_ARGS__))"
    print "#line 1 \"" FILENAME "\""
}

# A call is indented; a definition is not. No commit relies on the sync in pace.c, so no crash can
# show its absence: tests/engine/pacing.c counts it instead.
/^ / && name != "tiers/ssd/log/pace.c" && match($0, /(file_sync|log_sync|directory_sync|fs->sync)\(/) {
    $0 = substr($0, 1, RSTART - 1) "SYNC_UNLESS(" switch_for("sync") ", " \
        substr($0, RSTART, RLENGTH - 1) ", " substr($0, RSTART + RLENGTH)
}

name == "engine/access/batch.c" {
    weaken("ssd_is_current(table->ssd, record)", "")
    weaken("cache_find(cache, hash).slot != NO_SLOT", "!")
}

name == "engine/durability/compact.c" {
    weaken("ssd_address(table->ssd, key) != originals[i].address", "!")
}

!list { print }
