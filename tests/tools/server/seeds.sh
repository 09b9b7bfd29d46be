#!/bin/sh
# Write the fuzzer's first inputs into a directory: each command, well formed.
# The first byte of one chooses the server: @ is writable, A read-only, and B has a password.
set -eu
mkdir -p "$1"
cd "$1"
# Takes words as printf formats.
request() {
    printf '*%d\r\n' $#
    for word; do printf "\$%d\r\n$word\r\n" "$(printf -- "$word" | wc -c)"; done
}
one='\1\0\0\0\0\0\0\0'
bags='\0\0\0\0\0\0\0\0'$one
row='\0\0\200?\0\0\0@'
{ printf @; request SET t:3 "$row" NX; request MSET t:4 "$row" h:x '\0\0\200?'; request MGET t:3 h:x a:b:1 u:1; } >strings
{ printf @; request EXISTS t:1 h:-1; request DEL t:1 a:b:2; request SETNX t:1 "$row"; request GET t:1; request SAVE; } >keys
{ printf A; printf 'HELLO 3\r\nMULTI\r\nGET t:1\r\nPING x\r\nDBSIZE\r\nEXEC\r\nDEL t:1\r\nQUIT\r\n'; } >inline
{ printf B; printf 'GET t:1\nAUTH secret\nHELLO 2 AUTH default secret SETNAME n\nCLIENT GETNAME\nSELECT 0\nCONFIG GET save\n'; } >greetings
{ printf @; printf 'SCAN 0 MATCH t:* COUNT 1 TYPE string\nINFO all\nEMB.INFO t\nEMB.TABLES\nEMB.SCAN t 0 1\n'; } >reports
{ printf @; printf 'EMB.RESTRICT t 1 frequency\nEMB.EXPIRE t 0\nEMB.REMOVE_SMALL h 0.5\nMULTI\nDEL t:1\nDISCARD\n'; } >pruning
{
    printf @
    request EMB.LOOKUP t "$one" MISSING zeros MAX_NORM 1 PADDING_KEY 0 FOUND
    request EMB.LOOKUP_POOLED t "$one" "$bags" COMBINER mean WEIGHTS '\0\0\200?'
    request EMB.WEIGHT_GRADIENTS t "$one" "$bags" "$row"
    request EMB.CONTAINS t "$one"
    request EMB.PREFETCH t "$one"
} >reads
{
    printf @
    request EMB.APPLY t "$one" "$row" LR 0.5 CLIP_NORM 1 CLIP_VALUE 1 GRADIENT_SCALE 2
    request EMB.APPLY_POOLED t "$one" "$bags" "$row"
    request EMB.UPSERT t "$one" "$row"
    request EMB.REMOVE t "$one"
    request EMB.INSERT t "$one" "$row" FOUND
    request EMB.APPLY_MANY 5 t "$one" "$row" LR 1 3 h '' ''
    request EMB.SHARD 0 1
    request EMB.JOIN 0 1 g
    request EMB.ONCE 1 1 EMB.REMOVE t "$one"
} >writes
{ printf @; printf 'TYPE t:1\nSTRLEN h:1\nTTL t:9\nMEMORY USAGE t:1 SAMPLES 0\nUNLINK t:1\nCLIENT SETINFO lib-ver 1\nCLIENT LIST ID 1\n'; } >tools
{ printf A; printf 'COMMAND INFO mset\nHELLO 3\nCOMMAND DOCS scan\nCOMMAND GETKEYS mset a b\nCOMMAND COUNT\n'; } >commands
{
    printf @
    request MSET a:x:y "$row" 'a\tb:1' "$row" t:7 "$row"
    request EMB.UPSERT a "$one" "$row" TEXTS x TEXT_OFFSETS "$bags"
    request EMB.TEXTS a "$one"
    request EMB.SCAN a 0 9 TEXTS
    request SCAN 0 MATCH 'a*[^a-c\\]]?'
} >texts
