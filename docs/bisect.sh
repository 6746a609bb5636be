#!/bin/sh
# For `git bisect run`: is this commit slower than GOOD.json on one case? See gate.md.
#
#     sh bisect.sh GOOD.json --case NAME [other options of `mambatile bench`]
#
# Exit 0: good. 1: bad. 125: this commit cannot be judged. 255: no commit can be, so git stops.

if [ $# -lt 2 ] || [ ! -f "$1" ] || ! command -v mambatile > /dev/null; then
    echo "error: with mambatile on PATH, run: sh bisect.sh GOOD.json --case NAME" >&2
    exit 255
fi
good=$1
shift
scratch=$(mktemp -d) || exit 255
trap 'rm -rf "$scratch"' EXIT

say() { echo "bisect: $1. $(grep -v "^ " "$scratch/log" | tail -n 1)"; }
export COLUMNS=1000 # keeps the verdict on one line

slower=0
for _ in 1 2 3; do
    # A commit that crashes or computes wrong numbers has no speed, so it is neither good nor bad.
    if ! mambatile bench "$@" --baseline "$good" --out "$scratch/run.json" > "$scratch/log" 2>&1; then
        say skip
        exit 125
    fi
    mambatile compare "$good" "$scratch/run.json" --threshold "${THRESHOLD:-3%}" > "$scratch/log" 2>&1
    case $? in
        0) say good; exit 0 ;;
        1) slower=$((slower + 1)) ;;
        3) ;;
        *) break ;;
    esac
    # One false "bad" sends the search the wrong way for good, so it takes two processes that agree.
    if [ "$slower" -eq 2 ]; then
        say bad
        exit 1
    fi
done
say skip
exit 125
