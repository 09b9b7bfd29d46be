#!/bin/sh
# Run the demo as a user does. Usage: demo.sh PROGRAM CASE
set -eu
demo=$1
work=$(mktemp -d "$PWD/demo-XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir stores

fail() {
    cat out
    echo "FAILED: $*"
    exit 1
}

# Takes the exit status to expect, then the demo's arguments.
run() {
    expected=$1 status=0
    shift
    "$demo" --dir stores "$@" >out 2>&1 || status=$?
    [ $status = "$expected" ] || fail "demo $* exited with $status"
    [ -z "$(ls stores)" ] || fail "demo $* left its store behind"
}

says() { grep -qF -- "$1" out || fail "the output lacks '$1'"; }
digest() { grep '^Digest of the rows' out; }

# Takes the least AUC, then the arguments.
learns_the_same_on_ssd_and_in_memory() {
    least=$1
    shift
    run 0 --memory-only "$@"
    in_memory=$(digest)
    run 0 --dram 1MiB "$@"
    [ "$(digest)" = "$in_memory" ] || fail "in memory: $in_memory"
    says "every row is bit-identical"
    awk -v least="$least" '/^Progressive AUC/ { auc = $3 + 0 } END { exit !(auc >= least) }' out ||
        fail "the AUC is under $least"
    awk '$1 == "dram" { cached = $2 } $1 == "ssd" { hits = $4 } $1 == "Table:" { rows = $2 }
        END { exit !(hits > 0 && cached * 4 < rows) }' out || fail "the SSD did too little"
    cat out
}

# 70 impressions, with some values missing. Takes the chance of a click.
sample() {
    awk -v share="$1" 'BEGIN { for (i = 0; i < 70; i++) {
        line = rand() < share
        for (f = 1; f <= 39; f++)
            line = line "\t" (rand() < 0.1 ? "" : sprintf(f <= 13 ? "%d" : "a%07x", rand() * 99 - (f == 2) * 9))
        print line } }'
}

refuses() {
    run 1 "$1"
    says "$2"
}

case $2 in
made_up) learns_the_same_on_ssd_and_in_memory 0.65 --impressions 20000 ;;
criteo)
    data=${EMBTIER_DATA:-}
    [ -n "$data" ] || { echo "skipped: EMBTIER_DATA is not set" && exit 77; }
    learns_the_same_on_ssd_and_in_memory 0.72 "$data/criteo_8k_train.tsv"
    says "Trained on 7200 impressions"
    ;;
formats)
    sample 0.3 >plain
    run 0 plain
    plain=$(digest)
    awk '{ printf "%s\r\n\r\n", $0 }' plain >crlf_and_blanks
    tr '\t' , <plain >commas
    sed 's/[^,]*/"&"/g' commas >quotes
    sed 's/,\([0-9][0-9]*\),/,\1.0,/' commas >decimals
    { printf '\357\273\277label' && seq -f ',c%g' 39 | tr -d '\n' && echo && cat commas; } >header
    head -c -1 plain >no_last_newline
    tr '\n' '\r' <plain >returns
    tr , ';' <header >semicolons
    sed 's/$/,,/; 5s/^/,,,\n/' commas >trailing
    { echo "Clicks, day 0" && tail -c +4 header; } >title
    for file in crlf_and_blanks commas quotes decimals header no_last_newline returns semicolons \
        trailing title; do
        run 0 $file
        [ "$(digest)" = "$plain" ] || fail "$file gave other rows"
    done
    sed '70s/$/f/' plain >other_id
    run 0 other_id
    [ "$(digest)" != "$plain" ] || fail "the digest missed a changed id"
    sample 0 >no_clicks
    run 0 no_clicks
    says "AUC is undefined"
    ;;
bad_input)
    sample 0.3 >plain
    sed '50s/^./2/' plain >label && refuses label "label:50: the label is '2'"
    sed '3s/\t[^\t]*/\t12x/' plain >number && refuses number "number:3: column 2 is '12x'"
    sed '3s/\t[^\t]*/\t1.382/' plain >point && refuses point "point:3: column 2 is '1.382'"
    sed '9s/$/\tmore/' plain >long && refuses long "long:9: expected 40 columns"
    cut -f 2- plain >unlabelled && refuses unlabelled "but found 39"
    sed '1s/^.\t[^\t]*/yes\t7/' plain >word && refuses word "word:1: the label is 'yes'"
    tr -d '\n' <plain >endless && refuses endless "endless:1: the line is longer than 4095 bytes"
    refuses /dev/zero "zero:1: this is not UTF-8 text"
    gzip <plain >packed && refuses packed "packed:1: this is not UTF-8 text"
    : >empty && refuses empty "no impressions"
    refuses absent "absent: No such file"
    refuses stores "stores: Is a directory"
    run 2 --dir other plain && says "is given twice"
    ! "$demo" --dir absent plain >out 2>&1 || fail "it ran without its directory"
    says "cannot make a directory in absent"
    for flag in --dram=lots --dram=1KiB --impressions=-1 --unknown; do run 2 $flag; done
    ;;
interrupt)
    "$demo" --dir stores --impressions 1000000000 >out 2>&1 &
    while [ -z "$(ls stores)" ] && kill -0 $!; do sleep 0.05; done
    kill -TERM $!
    ! wait $! || fail "an interrupted run claimed success"
    says interrupted
    [ -z "$(ls stores)" ] || fail "the store was left behind"
    ;;
*) exit 2 ;;
esac
